"""Autograd for the torch ops.

It saves just what an eager call saves, in the same order and ranks: a checkpoint may run the
forward one way and recompute it the other.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attn_dispatch._contract.tensors import with_rank, without_rank
from attn_dispatch._runtime.arguments import needs_copy
from attn_dispatch._runtime.autograd import refuse_second_derivative
from attn_dispatch._runtime.memory import PLAIN_TYPES, in_memory
from attn_dispatch._runtime.packing import Packed


def _save(ctx: Any, packed: Packed, seed: Tensor | None, output: Sequence[Tensor]) -> None:
    spec, places = packed.unpack()[0].spec, packed.places()
    saved: dict[int | None, Tensor] = {}  # By place among the op's tensors; the seed has none.
    for arg in spec.tensors:
        if arg.role == "seed" and seed is not None:
            saved[None] = seed
        elif arg.name in places:
            tensor = packed.tensors[places[arg.name]]
            if not needs_copy(arg, tensor, output[0].device):
                saved[places[arg.name]] = with_rank(tensor, arg.ndim)
    ctx.save_for_backward(output[0], output[1], *saved.values())
    ctx.saved_places, ctx.places = list(saved), places
    ctx.packed = packed._replace(
        tensors=[None if n in saved else t.clone() for n, t in enumerate(packed.tensors)]
    )
    ctx.ranks = [tensor.ndim for tensor in packed.tensors]
    ctx.needing = [place for place, tensor in enumerate(packed.tensors) if tensor.requires_grad]
    ctx.was_plain = type(output[0]) in PLAIN_TYPES
    ctx.mark_non_differentiable(*output[2:])
    ctx.set_materialize_grads(False)


def _differentiate(
    ctx: Any, upstream: Sequence[Tensor | None], backward: Any, *context: Any
) -> list[Tensor | None]:
    """A gradient for each of the op's tensors. `context` tells `backward` the conditions."""
    arrived = given = [*upstream[:2], *ctx.saved_tensors]
    if ctx.was_plain:  # A subclass that comes only now may not know our op.
        with torch.no_grad():
            given = [
                None if t is None else in_memory(t, "a gradient or saved tensor") for t in given
            ]
    grad_out, grad_lse, out, lse, *others = given
    saved = dict(zip(ctx.saved_places, others, strict=True))
    tensors = [
        without_rank(saved.get(place, kept), rank)
        for place, (kept, rank) in enumerate(zip(ctx.packed.tensors, ctx.ranks, strict=True))
    ]
    packed: Packed = ctx.packed._replace(tensors=tensors)
    _, named, gradients = packed.unpack()[0]
    places = [ctx.places[name] for name in gradients]
    if not set(places).issuperset(ctx.needing):
        raise RuntimeError(
            f"this {packed.op} call was traced with gradients for {packed.gradients or 'nothing'}, "
            "and now more are wanted. Trace or export it with inputs that require them."
        )
    grad_lse = grad_lse if named.get("return_lse") else None
    with torch.no_grad():
        grads = backward(*packed, saved.get(None), *context, out, lse, grad_out, grad_lse)
    tied = refuse_second_derivative(grads, arrived)
    return list(map(dict(zip(places, tied, strict=True)).get, range(len(tensors))))


def save_with_ticket(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    packed = Packed(*inputs[:6])
    _save(ctx, packed, inputs[6], output)
    ctx.ticket = output[-1] if packed.gradients else None


def differentiate_with_ticket(ctx: Any, upstream: list[Tensor | None]) -> tuple[Any, ...]:
    grads = _differentiate(ctx, upstream, torch.ops.attn_dispatch.backward, ctx.ticket)
    # torch takes an empty list of any type for a list of tensors.
    lists: Any = (None if numbers else [] for numbers in (ctx.packed.ints, ctx.packed.floats))
    return None, None, grads, *lists, None, None


class Compiled(torch.autograd.Function):
    """Runs only while tracing. A formula on the op itself would cost the host at every step."""

    @staticmethod
    def forward(ctx: Any, packed: Packed, seed: Tensor | None, pin: str, *tensors: Tensor) -> Any:
        ops = torch.ops.attn_dispatch
        if pin:
            output = ops.forward_pinned.default(*packed, seed, pin)
            ctx.backward_call = ops.backward_pinned.default, pin, False
        else:
            output = list(ops.forward.bare(*packed, seed))
            ctx.backward_call = ops.backward.default, output.pop() if packed.gradients else None
        _save(ctx, packed, seed, output)
        return tuple(output)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> Any:
        return None, None, None, *_differentiate(ctx, upstream, *ctx.backward_call)
