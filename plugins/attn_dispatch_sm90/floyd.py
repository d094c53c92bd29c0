"""Translates a floyd call into the library's C structure, and makes it."""

import functools
from collections.abc import Mapping

import torch
from torch import Tensor

from attn_dispatch.plugin import FloydArgs, Problem, Result, Upstream, dropout, unexpanded
from attn_dispatch_sm90 import abi, calls, library, torch_private
from attn_dispatch_sm90.limits import MAX_NODE_STRIDE

_VALUES = FloydArgs._fields[:5]


def forward(problem: Problem, args: FloydArgs, result: Result) -> None:
    _run(problem, abi.FORWARD, args, result, {}, None)


def backward(
    problem: Problem,
    args: FloydArgs,
    result: Result,
    upstream: Upstream,
    grads: Mapping[str, Tensor],
) -> None:
    tensors = {f"grad_{name}": grad for name, grad in grads.items()}
    tensors["grad_out"] = upstream.out
    _run(problem, abi.BACKWARD, args, result, tensors, upstream.lse)


def _run(
    problem: Problem,
    direction: int,
    args: FloydArgs,
    result: Result,
    gradients: Mapping[str, Tensor],
    grad_lse: Tensor | None,
) -> None:
    key = ("sm90", direction)
    template = problem.memo.get(key) or problem.memo.setdefault(key, describe(problem, direction))
    call = abi.AttnFloydCall.from_buffer_copy(template)

    # Temporaries must outlast the launch, or the allocator would hand them out again.
    alive = []
    tensors = {name: getattr(args, name) for name in _VALUES} | {"out": result.out, **gradients}
    for name, tensor in tensors.items():
        tensor, strides = addressable(tensor)
        alive.append(tensor)
        setattr(call, name, (tensor.data_ptr(), strides))
    if args.mask is not None:
        mask, strides = score_term(args.mask, torch.bool)
        call.mask = (mask.data_ptr(), strides)
    if args.bias is not None:
        bias, strides = score_term(args.bias, torch.float32)
        call.bias = (bias.data_ptr(), strides)
    if args.lengths is not None:
        call.lengths = calls.lengths_of(args.lengths)
    if args.seed is not None:
        call.seed = args.seed.data_ptr()
        call.drop_below = dropout.threshold(args.dropout_p)
    call.keep_scale = 1 / (1 - args.dropout_p)
    call.scale, call.softcap = args.scale, args.softcap or 0
    call.lse = result.lse.data_ptr()
    if result.row_max is not None:
        call.row_max = result.row_max.data_ptr()
    if grad_lse is not None:
        call.grad_lse = grad_lse.data_ptr()
    call.device = device = args.q.device.index
    call.stream = torch_private.stream_handle(device)
    if error := library.installed().attn_sm90_run_floyd(call):
        raise RuntimeError(f"The sm90 floyd kernel could not start: {error.decode()}")


def describe(problem: Problem, direction: int) -> abi.AttnFloydCall:
    """The fields that all calls of a problem share."""
    dtype = calls.DTYPES[problem.dtype]
    return abi.AttnFloydCall(direction, dtype, problem.head_size, *problem.args.score_shape)


def addressable(tensor: Tensor) -> tuple[Tensor, tuple[int, ...]]:
    """`tensor`, copied if the kernel cannot address it, and its strides but the last."""
    strides = _row_strides(tensor.shape, tensor.stride())
    if strides and tensor.data_ptr() % calls.ALIGNMENT_BYTES == 0:
        return tensor, strides
    distinct = unexpanded(tensor, 4)
    return addressable(distinct.clone(memory_format=torch.contiguous_format).expand(tensor.shape))


@functools.lru_cache(maxsize=256)
def _row_strides(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[int, ...] | None:
    batch, head, first, second, channel = calls.broadcasting(shape, strides)
    if channel != 1 or (batch | head | first | second) % calls.ALIGNMENT_ELEMENTS:
        return None
    return (batch, head, first, second) if max(first, second) <= MAX_NODE_STRIDE else None


def score_term(tensor: Tensor, dtype: torch.dtype) -> tuple[Tensor, tuple[int, ...]]:
    """A mask or bias as the kernel reads it, and its strides."""
    strides = calls.strides_of(tensor)
    if tensor.dtype == dtype and max(strides[2:]) <= MAX_NODE_STRIDE:
        return tensor, strides
    copy = unexpanded(tensor).to(dtype, memory_format=torch.contiguous_format, copy=True)
    return copy, calls.strides_of(copy)
