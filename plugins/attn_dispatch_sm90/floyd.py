"""Translates a floyd call into the library's C structure, and makes it."""

import functools
import operator
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from attn_dispatch.plugin import FloydArgs, Problem, Result, Upstream, dropout, unexpanded
from attn_dispatch_sm90 import abi, calls, library, torch_private
from attn_dispatch_sm90.limits import MAX_NODE_STRIDE

_VALUES = FloydArgs._fields[:5]
# A forward has the first six.
_TENSORS = (*_VALUES, "out", "grad_out", *(f"grad_{name}" for name in _VALUES))
_ADDRESS_WORDS = tuple(getattr(abi.AttnFloydCall, name).offset // 8 for name in _TENSORS)
_in_order = operator.itemgetter(*_VALUES)


def forward(problem: Problem, args: FloydArgs, result: Result) -> None:
    _run(problem, abi.FORWARD, args, result, (*args[:5], result.out), None)


def backward(
    problem: Problem,
    args: FloydArgs,
    result: Result,
    upstream: Upstream,
    grads: Mapping[str, Tensor],
) -> None:
    tensors = (*args[:5], result.out, upstream.out, *_in_order(grads))
    _run(problem, abi.BACKWARD, args, result, tensors, upstream.lse)


def _run(
    problem: Problem,
    direction: int,
    args: FloydArgs,
    result: Result,
    tensors: Sequence[Tensor],
    grad_lse: Tensor | None,
) -> None:
    # Copies must outlast the launch, or the allocator would hand them out again.
    call, _alive = pointing_at(problem, direction, tensors)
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


def pointing_at(
    problem: Problem, direction: int, tensors: Sequence[Tensor]
) -> tuple[abi.AttnFloydCall, Sequence[Tensor]]:
    """A call with its sizes and tensors filled in, and those tensors, some of which may be copies.

    A small graph's step waits for the host, so strides that were seen before are not filled again.
    """
    key = ("sm90", direction, *map(Tensor.stride, tensors))
    template, addresses = problem.memo.get(key), [*map(Tensor.data_ptr, tensors)]
    if template is None or functools.reduce(operator.or_, addresses) % calls.ALIGNMENT_BYTES:
        dtype, sizes = calls.DTYPES[problem.dtype], problem.args.score_shape
        call = abi.AttnFloydCall(direction, dtype, problem.head_size, *sizes)
        usable, strides = zip(*map(addressable, tensors), strict=True)
        for name, tensor, own in zip(_TENSORS, usable, strides, strict=False):
            setattr(call, name, (tensor.data_ptr(), own))
        if all(map(operator.is_, usable, tensors)):
            problem.memo[key] = bytes(call)
        return call, usable
    call = abi.AttnFloydCall.from_buffer_copy(template)
    words = memoryview(call).cast("B").cast("Q")
    for word, address in zip(_ADDRESS_WORDS, addresses, strict=False):
        words[word] = address
    return call, tensors


def addressable(tensor: Tensor) -> tuple[Tensor, tuple[int, ...]]:
    """`tensor`, copied if the kernel cannot address it, and its strides but the last."""
    batch, head, first, second, channel = calls.strides_of(tensor)
    misaligned = tensor.data_ptr() % calls.ALIGNMENT_BYTES or (
        (batch | head | first | second) % calls.ALIGNMENT_ELEMENTS
    )
    if channel == 1 and not misaligned and max(first, second) <= MAX_NODE_STRIDE:
        return tensor, (batch, head, first, second)
    distinct = unexpanded(tensor, 4)
    return addressable(distinct.clone(memory_format=torch.contiguous_format).expand(tensor.shape))


def score_term(tensor: Tensor, dtype: torch.dtype) -> tuple[Tensor, tuple[int, ...]]:
    """A mask or bias as the kernel reads it, and its strides."""
    strides = calls.strides_of(tensor)
    if tensor.dtype == dtype and max(strides[2:]) <= MAX_NODE_STRIDE:
        return tensor, strides
    copy = unexpanded(tensor).to(dtype, memory_format=torch.contiguous_format, copy=True)
    return copy, calls.strides_of(copy)
