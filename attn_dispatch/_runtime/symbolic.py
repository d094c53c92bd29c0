"""Questions about a call that is being traced, answered at the sizes that it was first given."""

import concurrent.futures
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from attn_dispatch._runtime.packing import Packed

T = TypeVar("T")


def _example(size: Any) -> int:
    """Unlike `int`, it adds no guard."""
    value = size.node.hint if isinstance(size, torch.SymInt) else size
    if value is None:
        raise LookupError("the size depends on data")
    return int(value)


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

    # The tracer's modes belong to this thread, so they neither fake nor record another's tensors.
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(ask).result()
