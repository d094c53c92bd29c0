"""Cheap repeated launches of Triton kernels, and the input layout that they expect."""

from __future__ import annotations

import functools
import math
import threading
from typing import Any

import torch
from torch import Tensor

from attn_dispatch.plugin import unexpanded
from attn_dispatch_triton.triton_private import (
    DirectLaunch,
    any_alignment,
    direct_launch,
    parameter_names,
)

# The width of a vector load, and the pointer alignment that Triton specialises on.
VECTOR_BYTES = 16

# Triton's interpreter patches the language module while it runs, so it takes one thread at a time.
_jit_lock = threading.Lock()


class Launch:
    """One kernel launch with everything fixed but the addresses of its tensors.

    Triton's own call path works out the specialisation from every argument on every call, which
    takes longer than a small kernel runs. A Launch goes that way once, and then calls the compiled
    kernel directly, on the current stream.

    The kernel's leading parameters are its tensors and tensor descriptors, passed to the call; all
    others are fixed here by name, along with options such as `num_warps`. Every call must bring
    the same dtypes, and None or a float in the same places. Keep a Launch in `problem.memo`, under
    a key that holds whatever it fixes and the problem does not: the strides of `aligned` tensors
    and of upstream gradients, and the dot precision.
    """

    def __init__(self, kernel: Any, grid: tuple[int, ...], /, **fixed: Any) -> None:
        self.kernel = kernel
        self.grid = (*grid, 1, 1)[:3]
        # The main loops are written for fused multiply-adds, whatever Triton's default is.
        self.fixed = {"enable_fp_fusion": True, **fixed}
        self._tensor_places: list[int] | None = None
        self._compiled: Any = None  # Triton may unload a kernel that nothing refers to
        self.direct: DirectLaunch | None = None
        """Once compiled: launches on a sequence of aligned addresses, and checks nothing."""

    def __call__(self, *tensors: Any) -> None:
        addresses, bits = list(tensors), 0
        if self._tensor_places is None:
            self._tensor_places = [i for i, t in enumerate(tensors) if isinstance(t, Tensor)]
        for place in self._tensor_places:
            addresses[place] = address = tensors[place].data_ptr()
            bits |= address
        # Only the kernel that was specialised for aligned pointers is kept.
        all_aligned = bits % VECTOR_BYTES == 0 or self._aligned_where_it_matters(tensors)
        if all_aligned and self.direct is not None:
            self.direct(addresses)
            return
        if (names := parameter_names(self.kernel)) is not None:
            unfixed = [name for name in names if name not in self.fixed]
            if len(tensors) != len(unfixed):
                raise TypeError(f"got {len(tensors)} tensors for the parameters {unfixed}")
        with _jit_lock:
            compiled = self.kernel[self.grid](*tensors, **self.fixed)
            # The interpreter compiles nothing.
            if all_aligned and compiled is not None and self._compiled is None:
                self._compiled = compiled
                self.direct = direct_launch(self.kernel, compiled, self.grid, self.fixed)

    def _aligned_where_it_matters(self, tensors: tuple[Any, ...]) -> bool:
        """Small tensors are often slices, such as one layer's scale, and a kernel may allow it."""
        names, exempt = parameter_names(self.kernel), any_alignment(self.kernel)
        return names is not None and all(
            name in exempt or not isinstance(t, Tensor) or t.data_ptr() % VECTOR_BYTES == 0
            for name, t in zip(names, tensors, strict=False)
        )


def row_alignment(head_size: int, dtype: torch.dtype) -> int:
    """The number of elements that divides the offset of every row of an `aligned` tensor.

    It holds for the outputs and gradients that the core allocates, too.
    """
    return math.gcd(head_size, VECTOR_BYTES // dtype.itemsize)


def aligned(tensor: Tensor) -> Tensor:
    """`tensor` itself if vector loads can read its rows, and otherwise a copy that they can.

    A row that `tensor` repeats with stride 0 is copied once.
    """
    if tensor.data_ptr() % VECTOR_BYTES == 0 and _has_aligned_rows(
        tensor.shape, tensor.stride(), tensor.dtype
    ):
        return tensor
    rows = unexpanded(tensor, tensor.ndim - 1)
    return rows.clone(memory_format=torch.contiguous_format).expand_as(tensor)


@functools.lru_cache(maxsize=4096)
def _has_aligned_rows(shape: torch.Size, strides: tuple[int, ...], dtype: torch.dtype) -> bool:
    alignment = row_alignment(shape[-1], dtype)
    return (strides[-1] == 1 or shape[-1] == 1) and all(
        size == 1 or stride % alignment == 0
        for size, stride in zip(shape[:-1], strides[:-1], strict=True)
    )
