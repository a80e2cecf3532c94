"""An operator's kernel at the dispatcher's autograd key.

Like those of PyTorch's own operators, it serves one level of `torch.func` at a time.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import _C
from torch._C._functorch import get_single_level_autograd_function_allowed, set_single_level_autograd_function_allowed
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction

from krn.runtime.errors import UsageError
from krn.torch.computing import as_result

# Where only these are left below autograd, no mode, subclass or transform waits for the call.
_PLAIN = {_C.DispatchKeySet(key).raw_repr() for key in (_C.DispatchKey.CPU, _C.DispatchKey.CUDA)}


def autograd_kernel(overload: Any, run: Callable[..., Any], record: Callable[..., Any]) -> Callable[..., Any]:
    """`run` computes the results. `record` applies a function below, to a way to get them and the arguments."""

    def below(keys: Any, arguments: tuple[Any, ...]) -> Any:
        keys &= _C._after_ADInplaceOrView_keyset
        with _C._AutoDispatchBelowAutograd():
            return run(*arguments) if keys.raw_repr() in _PLAIN else overload.redispatch(keys, *arguments)

    def kernel(keys: Any, *arguments: Any) -> Any:
        is_recorded = _C.is_grad_enabled()
        if not (is_recorded and _C._any_requires_grad(*arguments)) and forward_ad._current_level < 0:
            return below(keys, arguments)
        has_tangents = _C._is_fwd_grad_enabled()

        def compute() -> Any:
            if not _C._are_functorch_transforms_active():
                return below(keys, arguments)
            # A function turns both modes off, and the levels below must still see them.
            with torch.set_grad_enabled(is_recorded), forward_ad._set_fwd_grad_enabled(has_tangents):
                return below(keys, arguments)

        was_allowed = get_single_level_autograd_function_allowed()
        set_single_level_autograd_function_allowed(True)
        try:
            return record(compute, *arguments)
        finally:
            set_single_level_autograd_function_allowed(was_allowed)

    return kernel


class KrnOperator(_SingleLevelFunction):
    """It saves the inputs, and perhaps the sums of a product. The derivatives compute again what else they need."""

    @staticmethod
    def forward(ctx: Any, operator: Any, compute: Callable[[], Any], *arguments: Any) -> Any:
        tensors = [own if isinstance(own, torch.Tensor) else None for own in arguments]
        ctx.operator, ctx.others = operator, [None if isinstance(own, torch.Tensor) else own for own in arguments]
        ctx.wanted = wanted = [slot for slot, is_needed in enumerate(ctx.needs_input_grad[2:]) if is_needed]
        ctx.set_materialize_grads(False)
        if forward_ad._current_level >= 0:
            ctx.save_for_forward(None, *tensors)
        elif not _C._are_functorch_transforms_active() and operator.computation.keeps(wanted, arguments):
            *results, kept = operator.keep(*arguments)
            ctx.save_for_backward(kept, *tensors)
            return as_result(results)
        ctx.save_for_backward(None, *tensors)
        return compute()

    @staticmethod
    def backward(ctx: Any, *seeds: Any) -> tuple[Any, ...]:
        (kept, *arguments), slots = _saved(ctx), ctx.operator.schema.tensors
        gradients = [None] * len(arguments)
        if any(seed is not None for seed in seeds):
            found = ctx.operator.vjp(ctx.wanted, kept, *seeds, *arguments)
            for slot, gradient in zip(slots, found if len(slots) > 1 else [found], strict=True):
                if slot in ctx.wanted:
                    gradients[slot] = gradient
        return None, None, *gradients

    @staticmethod
    def jvp(ctx: Any, _operator: None, _compute: None, *tangents: Any) -> Any:
        seeds = [tangents[slot] if slot < len(tangents) else None for slot in ctx.operator.schema.tensors]
        return ctx.operator.jvp(*seeds, *_saved(ctx)[1:])


def _saved(ctx: Any) -> list[Any]:
    """What was kept, and the arguments."""
    pairs = zip(ctx.saved_tensors, (None, *ctx.others), strict=True)
    return [other if tensor is None else tensor for tensor, other in pairs]


class Undifferentiable(_SingleLevelFunction):
    """For a derivative's results, which would otherwise pass for constants."""

    @staticmethod
    def forward(ctx: Any, title: str, compute: Callable[[], Any], *_: Any) -> Any:
        ctx.title = title
        return compute()

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        raise UsageError(f"{ctx.title}: an operator of krn's has no second derivative, so no double backward")

    jvp = backward
