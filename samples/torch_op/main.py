"""A forward and a backward kernel as a PyTorch operator, for tensors on the CPU or on CUDA."""

from functools import cache
from pathlib import Path

import torch

import krn


@cache
def module_for(device: str) -> krn.Module:
    return krn.load(Path(__file__).with_name("swish.krn"), backend=device)


def launch(name: str, *inputs: torch.Tensor) -> torch.Tensor:
    out = inputs[0].new_empty(inputs[0].shape)
    module_for(out.device.type)[name](*(tensor.reshape(-1) for tensor in (*inputs, out)))
    return out


@torch.library.custom_op("krn_sample::swish", mutates_args=())
def swish(x: torch.Tensor) -> torch.Tensor:
    return launch("forward", x)


@torch.library.custom_op("krn_sample::swish_backward", mutates_args=())
def swish_backward(x: torch.Tensor, dy: torch.Tensor) -> torch.Tensor:
    return launch("backward", x, dy)


swish.register_fake(lambda x: x.new_empty(x.shape))
swish_backward.register_fake(lambda x, dy: x.new_empty(x.shape))
swish.register_autograd(
    lambda ctx, dy: swish_backward(*ctx.saved_tensors, dy),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


def main(device: str = "cuda" if torch.cuda.is_available() else "cpu") -> None:
    x = torch.randn(5, 7, dtype=torch.float64, device=device, requires_grad=True)
    torch.testing.assert_close(swish(x), torch.nn.functional.silu(x))
    assert torch.autograd.gradcheck(swish, x)
    results = torch.library.opcheck(swish, (x,))
    print(f"torch_op: on {device}, the gradient is right and {len(results)} checks of opcheck pass")


if __name__ == "__main__":
    main()
