"""Autograd for eager calls."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attn_dispatch._contract.kernel import Result
from attn_dispatch._contract.tensors import with_rank, without_rank
from attn_dispatch._runtime import pins
from attn_dispatch._runtime.memory import PLAIN_TYPES, in_memory
from attn_dispatch._runtime.packing import pack
from attn_dispatch._runtime.plan import Plan, row_sum
from attn_dispatch._runtime.torch_private import direct_apply, under_dispatch_mode

_PLAIN_OR_NONE = PLAIN_TYPES | {type(None)}
_new_tuple = tuple.__new__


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
        if plan.copied:  # The torch ops make no such copies, and both ways must save alike.
            ctx.copies = {name: getattr(call[1], name) for name in plan.copied}
            tensors = plan.tensors_of(call[1]._replace(**dict.fromkeys(plan.copied)))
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
        saved = given = ctx.saved_tensors
        if not _PLAIN_OR_NONE.issuperset(map(type, saved)):  # A hook may give back anything.
            with torch.no_grad():
                saved = tuple(None if t is None else in_memory(t, "a saved tensor") for t in saved)
        args = plan.with_tensors(saved[2:])
        if plan.copied:
            args = args._replace(**ctx.copies)
        result = _new_tuple(Result, (saved[0], saved[1].contiguous(), None))
        grad_lse = others[0] if plan.returns_lse else None
        backward = _backward_as_op if under_dispatch_mode() else Plan.backward
        if torch.is_grad_enabled():
            with torch.no_grad():
                grads = backward(plan, args, result, grad_out, grad_lse)
            tied = refuse_second_derivative(list(grads.values()), (grad_out, grad_lse, *given))
            grads = dict(zip(grads, tied, strict=True))
        else:
            grads = backward(plan, args, result, grad_out, grad_lse)
        return None, *map(grads.get, plan.tensor_names)


def _backward_as_op(plan: Plan, args: Any, result: Result, *upstream: Tensor | None) -> Any:
    """For a dispatch mode that began after the forward, and expects to see every torch op."""
    named, seed = dict(plan.options), None
    for arg in plan.spec.tensors:
        tensor = getattr(args, arg.name)
        if arg.role == "seed":
            seed = tensor
        elif isinstance(tensor, Tensor):
            named[arg.name] = without_rank(tensor, plan.ranks[arg.name])
    packed = pack(plan.spec.name, named, plan.gradients, None)
    given = [None if grad is None else in_memory(grad, "a gradient") for grad in upstream]
    ticket = pins.ticket_for(plan.conditions)
    grads = torch.ops.attn_dispatch.backward(*packed, seed, ticket, *result[:2], *given)
    return {
        name: with_rank(grad, getattr(args, name).ndim)
        for name, grad in zip(plan.gradients, grads, strict=True)
    }


attend = direct_apply(Attention)
