"""Small tensor utilities that the core and kernels share."""

from collections.abc import Sequence

import torch
from torch import Tensor

FLOAT_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def accumulation_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype of the LSE, and of sums, for inputs of `dtype`."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def dense_strides(like: Tensor) -> tuple[int, ...]:
    """Dense strides with the last axis innermost and the others in `like`'s memory order.

    An axis of size 1 or stride 0 has no place in memory, so it keeps its logical position.
    """
    shape, strides = like.shape, like.stride()
    placed = [axis for axis in range(len(shape) - 1) if shape[axis] != 1 and strides[axis] != 0]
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


def device_constant(values: Sequence[int], device: torch.device) -> Tensor:
    """An int32 tensor of `values`, made without a sync, also while a CUDA graph is captured."""
    if device.type == "cuda" and len(values) and torch.cuda.is_current_stream_capturing():
        # A captured copy would read host memory that is gone by the replay; a fill would not.
        filled = {v: torch.full((), v, dtype=torch.int32, device=device) for v in set(values)}
        return torch.stack([filled[value] for value in values])
    return torch.tensor(values, dtype=torch.int32, device="cpu").to(device, non_blocking=True)


def tf32_allowed() -> bool:
    """Whether the user lets fp32 matmuls on CUDA round their operands to TF32."""
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")
