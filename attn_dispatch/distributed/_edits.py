"""Makes an edit in place before the backward raise, as it does for plain tensors.

Autograd saves local tensors, but an edit of a DTensor counts only on the DTensor's own version.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from attn_dispatch._runtime.memory import PLAIN_TYPES
from attn_dispatch._runtime.torch_private import version_witness


class _Watch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Sequence[DTensor], saved: bool, *results: DTensor) -> Any:
        # New DTensors on the same memory: autograd would forbid any edit of an input handed back.
        fresh = tuple(
            DTensor.from_local(
                r.to_local(), r.device_mesh, r.placements, shape=r.shape, stride=r.stride()
            )
            for r in results
        )
        ctx.save_for_backward(*map(version_witness, (*inputs, *(fresh if saved else ()))))
        ctx.set_materialize_grads(False)
        return fresh

    @staticmethod
    def backward(ctx: Any, *grads: DTensor | None) -> Any:
        _ = ctx.saved_tensors  # Reading them compares their versions.
        return None, None, *grads


def shares_memory(given: Any, piece: Any) -> bool:
    """Whether `given` is a DTensor whose edits reach `piece`, as they do not reach a copy."""
    if not isinstance(given, DTensor):
        return False
    with torch.no_grad():
        own = given.to_local()
    return type(own) not in PLAIN_TYPES or own.untyped_storage() is piece.untyped_storage()


def watch_edits(
    results: Sequence[DTensor], inputs: Sequence[DTensor], results_saved: bool
) -> tuple[DTensor, ...]:
    """`results`, of which the differentiable ones come first, now watched along with `inputs`."""
    differentiable = [result for result in results if result.requires_grad]
    return *_Watch.apply(inputs, results_saved, *differentiable), *results[len(differentiable) :]
