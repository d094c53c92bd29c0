"""Questions about a call that is being traced, answered at the sizes that it was first given."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from attn_dispatch._runtime.packing import Packed
from attn_dispatch._runtime.torch_private import example_size, outside_modes

T = TypeVar("T")


def _example(size: Any) -> int:
    value = example_size(size)
    if value is None:
        raise LookupError("the size depends on data")
    return value


def at_example_sizes(packed: Packed, question: Callable[[Packed], T], unknown: T) -> T:
    """Ask about the call with meta tensors and plain ints; `unknown` if a size depends on data."""
    try:
        ints = list(map(_example, packed.ints))
        forms = [
            (list(map(_example, t.shape)), list(map(_example, t.stride())), t.dtype)
            for t in packed.tensors
        ]
    except LookupError:
        return unknown

    def ask() -> T:
        tensors: list[Tensor] = [
            torch.empty_strided(shape, strides, dtype=dtype, device="meta")
            for shape, strides, dtype in forms
        ]
        return question(packed._replace(tensors=tensors, ints=ints))

    return outside_modes(ask)
