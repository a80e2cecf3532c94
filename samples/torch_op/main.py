"""Learns an activation's slopes with PyTorch. The kernel is an operator, for tensors on the CPU or on CUDA."""

from pathlib import Path

import torch

import krn


def main(device):
    swish = krn.torch.op(krn.load(Path(__file__).with_name("swish.krn")).swish)

    torch.manual_seed(0)
    x, hidden = torch.randn(256, 4, device=device), torch.tensor([0.5, 1.0, 1.5, 2.0], device=device)
    wanted = x * torch.sigmoid(hidden * x)
    beta = torch.ones(4, device=device, requires_grad=True)
    for _ in range(200):
        (gradient,) = torch.autograd.grad((swish(x, beta) - wanted).square().mean(), beta)
        beta.data -= 15 * gradient
    torch.testing.assert_close(beta, hidden, atol=0.01, rtol=0)
    print(f"torch_op: on {device}, gradient descent finds the slopes {[round(own, 2) for own in beta.tolist()]}")


if __name__ == "__main__":
    main("cuda" if torch.cuda.is_available() else "cpu")
