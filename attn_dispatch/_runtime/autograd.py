"""Autograd for eager calls."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attn_dispatch._contract.kernel import Result
from attn_dispatch._runtime.plan import Plan, row_sum


def outputs(plan: Plan, result: Result) -> Any:
    """What the caller asked for."""
    if result.row_max is not None:
        return result.out, result.row_max, row_sum(result.lse, result.row_max)
    return (result.out, result.lse) if plan.returns_lse else result.out


class _NoSecondDerivative(torch.autograd.Function):
    """Ties gradients to their inputs, so that differentiating them fails instead of giving 0."""

    @staticmethod
    def forward(ctx: Any, grads: Sequence[Tensor], *inputs: Tensor | None) -> tuple[Tensor, ...]:
        return tuple(grads)

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        raise RuntimeError(
            "attn_dispatch has no second derivatives. For a gradient penalty or a Hessian, "
            "write this attention out in plain PyTorch."
        )


def refuse_second_derivative(
    grads: Sequence[Tensor], inputs: Sequence[Tensor | None]
) -> Sequence[Tensor]:
    return _NoSecondDerivative.apply(grads, *inputs) if torch.is_grad_enabled() else grads


class Attention(torch.autograd.Function):
    # `forward` takes ctx because the `setup_context` form costs five times as much per call.
    @staticmethod
    def forward(ctx: Any, call: tuple[Plan, Any], *tensors: Tensor | None) -> Any:
        plan = ctx.plan = call[0]
        result = plan.forward(call[1])
        ctx.save_for_backward(result.out, result.lse, *tensors)
        if not plan.returns_more:
            return result.out
        ctx.set_materialize_grads(False)
        returned = outputs(plan, result)
        if plan.returns_stats:
            ctx.mark_non_differentiable(*returned[1:])
        return returned

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor | None, *others: Tensor | None) -> Any:
        plan: Plan = ctx.plan
        saved = ctx.saved_tensors
        call = (
            plan.args_type._make(saved[2:] + plan.fixed_fields),
            Result(saved[0], saved[1].contiguous()),
        )
        grad_lse = others[0] if plan.returns_lse else None
        if torch.is_grad_enabled():
            with torch.no_grad():
                grads = plan.backward(*call, grad_out, grad_lse)
            tied = refuse_second_derivative(list(grads.values()), (grad_out, grad_lse, *saved[2:]))
            grads = dict(zip(grads, tied, strict=True))
        else:
            grads = plan.backward(*call, grad_out, grad_lse)
        return None, *map(grads.get, plan.tensor_names)


# `Function.apply` first prepares for torch.func, which `call` has ruled out, at thrice the cost.
attend = super(torch.autograd.Function, Attention).apply
