"""Small tensor utilities that the core and kernels share."""

from collections.abc import Sequence

import torch
from torch import Tensor

FLOAT_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def accumulation_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype of the LSE, and of sums, for inputs of `dtype`."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def is_quantized(tensor: Tensor) -> bool:
    return tensor.dtype.is_floating_point and tensor.dtype.itemsize == 1


def dense_strides(like: Tensor, shape: Sequence[int] | None = None) -> tuple[int, ...]:
    """Dense strides with the last axis innermost and the others in `like`'s memory order.

    They are for `shape`, by default that of `like`; one of another rank is contiguous. An axis of
    size 1 or stride 0 has no place in memory, so it keeps its logical position.
    """
    sizes, strides = like.shape, like.stride()
    shape = sizes if shape is None else shape
    outer = range(len(shape) - 1 if len(shape) == len(sizes) else 0)
    placed = [axis for axis in outer if sizes[axis] != 1 and strides[axis] != 0]
    order = list(range(len(shape)))
    for position, axis in zip(placed, sorted(placed, key=lambda a: -strides[a]), strict=True):
        order[position] = axis
    dense, step = [0] * len(shape), 1
    for axis in reversed(order):
        dense[axis] = step
        step = step * torch.sym_max(shape[axis], 1)
    return tuple(dense)


def empty_dense(like: Tensor) -> Tensor:
    return like.new_empty_strided(like.shape, dense_strides(like))


def unexpanded(tensor: Tensor, axes: int | None = None) -> Tensor:
    """A view in which each axis of stride 0, or each such among the first `axes`, has size 1."""
    return tensor[tuple(slice(None if stride else 1) for stride in tensor.stride()[:axes])]


def with_rank(tensor: Tensor, ndim: int) -> Tensor:
    """A view with axes of size 1 added in front."""
    return tensor if tensor.ndim >= ndim else tensor[(None,) * (ndim - tensor.ndim)]


def without_rank(tensor: Tensor, ndim: int) -> Tensor:
    """Undoes `with_rank` for a tensor that had `ndim` axes."""
    return tensor if tensor.ndim <= ndim else tensor[(0,) * (tensor.ndim - ndim)]


def meta_like(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def capturing(device: torch.device) -> bool:
    """Whether work for `device` is being recorded in a CUDA graph."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """A copy of a host tensor, which may be overwritten or freed as soon as this returns."""
    # Only CUDA is known to read the source before a non-blocking copy returns, and then only from
    # pageable memory.
    return tensor.to(device, non_blocking=device.type == "cuda" and not tensor.is_pinned())


def device_constant(values: Sequence[int], device: torch.device) -> Tensor:
    """An int32 tensor of `values`, made without a sync, also while a CUDA graph is captured."""
    if len(values) and capturing(device):
        # A captured copy would read host memory that is gone by the replay; a fill would not.
        filled = {v: torch.full((), v, dtype=torch.int32, device=device) for v in set(values)}
        return torch.stack([filled[value] for value in values])
    return to_device(torch.tensor(values, dtype=torch.int32, device="cpu"), device)


def tf32_allowed() -> bool:
    """Whether the user lets fp32 matmuls on CUDA round their operands to TF32."""
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")
