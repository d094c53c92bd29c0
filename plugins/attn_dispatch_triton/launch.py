"""Cheap repeated launches of Triton kernels, and the input layout that they expect."""

from __future__ import annotations

import functools
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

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
    the same dtypes, and None in the same places. Keep a Launch in `problem.memo`, under a key that
    holds whatever it fixes and the problem does not: the strides of `aligned` tensors and of
    upstream gradients, and the dot precision.
    """

    def __init__(self, kernel: Any, grid: tuple[int, ...], /, **fixed: Any) -> None:
        self.kernel = kernel
        self.grid = (*grid, 1, 1)[:3]
        self.fixed = fixed
        self._trailing = tuple(fixed[name] for name in kernel.arg_names if name in fixed)
        self.direct: Callable[[Sequence[Any]], None] | None = None
        """Once compiled: launches on a sequence of aligned addresses, and checks nothing."""

    def __call__(self, *tensors: Any) -> None:
        addresses, bits = [], 0
        for argument in tensors:
            if isinstance(argument, Tensor):
                argument = argument.data_ptr()
                bits |= argument
            addresses.append(argument)
        # Only the kernel that was specialised for aligned pointers is kept.
        all_aligned = bits % VECTOR_BYTES == 0
        if all_aligned and self.direct is not None:
            self.direct(addresses)
            return
        if len(tensors) + len(self._trailing) != len(self.kernel.arg_names):
            unfixed = [name for name in self.kernel.arg_names if name not in self.fixed]
            raise TypeError(f"got {len(tensors)} tensors for the parameters {unfixed}")
        with _jit_lock:
            compiled = self.kernel[self.grid](*tensors, **self.fixed)
        if all_aligned and compiled is not None:  # the interpreter compiles nothing
            self.direct = self._bind(compiled)

    def _bind(self, compiled: Any) -> Callable[[Sequence[Any]], None]:
        """`compiled[grid]`, less the look-ups and profiler hooks that are a third of its time."""
        from triton.runtime import driver

        device, current_stream = (
            driver.active.get_current_device(),
            driver.active.get_current_stream,
        )
        run, grid, trailing = compiled.run, self.grid, self._trailing
        handles = (compiled.function, compiled.packed_metadata, None, None, None)
        return lambda addresses: run(*grid, current_stream(device), *handles, *addresses, *trailing)


def row_alignment(head_size: int, dtype: torch.dtype) -> int:
    """The number of elements that divides the offset of every row of an `aligned` tensor.

    It holds for the outputs and gradients that the core allocates, too.
    """
    return math.gcd(head_size, VECTOR_BYTES // dtype.itemsize)


def aligned(tensor: Tensor) -> Tensor:
    """`tensor` itself if vector loads can read its rows, and otherwise a contiguous copy."""
    if tensor.data_ptr() % VECTOR_BYTES == 0 and _has_aligned_rows(
        tensor.shape, tensor.stride(), tensor.dtype
    ):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


@functools.lru_cache(maxsize=4096)
def _has_aligned_rows(shape: torch.Size, strides: tuple[int, ...], dtype: torch.dtype) -> bool:
    alignment = row_alignment(shape[-1], dtype)
    return (strides[-1] == 1 or shape[-1] == 1) and all(
        size == 1 or stride % alignment == 0
        for size, stride in zip(shape[:-1], strides[:-1], strict=True)
    )
