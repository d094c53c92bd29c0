"""Autograd for the torch ops.

It saves just what an eager call saves, in the same order and ranks: a checkpoint may run the
forward one way and recompute it the other.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from attn_dispatch._contract.tensors import with_rank, without_rank
from attn_dispatch._runtime import indices
from attn_dispatch._runtime.autograd import refuse_second_derivative
from attn_dispatch._runtime.memory import PLAIN_TYPES, in_memory
from attn_dispatch._runtime.packing import Packed


def save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    packed, (seed, *pin) = Packed(*inputs[:6]), inputs[6:]
    spec, places = packed.unpack()[0].spec, packed.places()
    saved: dict[int | None, Tensor] = {}  # By place among the op's tensors; the seed has none.
    for arg in spec.tensors:
        if arg.role == "seed" and seed is not None:
            saved[None] = seed
        elif arg.name in places:
            tensor = packed.tensors[places[arg.name]]
            if arg.role != "index" or not indices.needs_copy(tensor, output[0].device):
                saved[places[arg.name]] = with_rank(tensor, arg.ndim)
    ctx.save_for_backward(output[0], output[1], *saved.values())
    ctx.saved_places, ctx.places = list(saved), places
    ctx.packed = packed._replace(
        tensors=[None if n in saved else t.clone() for n, t in enumerate(packed.tensors)]
    )
    ctx.ranks = [tensor.ndim for tensor in packed.tensors]
    ctx.needing = [place for place, tensor in enumerate(packed.tensors) if tensor.requires_grad]
    ctx.pin, ctx.ticket = pin, None if pin or not packed.gradients else output[-1]
    ctx.was_plain = type(output[0]) in PLAIN_TYPES
    ctx.mark_non_differentiable(*output[2:])
    ctx.set_materialize_grads(False)


def differentiate(
    backward: Callable[..., Sequence[Tensor]], ctx: Any, upstream: list[Tensor | None]
) -> tuple[Any, ...]:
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
    context = (*ctx.pin, False) if ctx.pin else (ctx.ticket,)
    with torch.no_grad():
        grads = backward(*packed, saved.get(None), *context, out, lse, grad_out, grad_lse)
    tied = refuse_second_derivative(grads, arrived)
    per_tensor = list(map(dict(zip(places, tied, strict=True)).get, range(len(tensors))))
    # torch takes an empty list of any type for a list of tensors.
    lists: Any = (None if numbers else [] for numbers in (packed.ints, packed.floats))
    return None, None, per_tensor, *lists, None, None, *(None for _ in ctx.pin)
