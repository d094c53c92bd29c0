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
_PAIR_TENSORS = (*_VALUES, "out", "grad_out", *(f"grad_{name}" for name in _VALUES))
_OTHER_TENSORS = ("mask", "bias", "seed", "lengths", "lse", "row_max", "grad_lse")
# Each of these fields starts with its address.
_PAIR_WORDS, _OTHER_WORDS = (
    tuple(getattr(abi.AttnFloydCall, name).offset // 8 for name in names)
    for names in (_PAIR_TENSORS, _OTHER_TENSORS)
)
_in_order = operator.itemgetter(*_VALUES)


def forward(problem: Problem, args: FloydArgs, result: Result) -> None:
    pairs, statistics = (*args[:5], result.out), (result.lse, result.row_max)
    _launch(*prepared(problem, abi.FORWARD, args, pairs, statistics))


def backward(
    problem: Problem,
    args: FloydArgs,
    result: Result,
    upstream: Upstream,
    grads: Mapping[str, Tensor],
) -> None:
    pairs = (*args[:5], result.out, upstream.out, *_in_order(grads))
    _launch(*prepared(problem, abi.BACKWARD, args, pairs, (result.lse, None, upstream.lse)))


def _launch(call: abi.AttnFloydCall, *_alive: object) -> None:
    """Copies must outlast the launch, or the allocator would hand them out again."""
    call.stream = torch_private.stream_handle(call.device)
    if error := library.installed().attn_sm90_run_floyd(call):
        raise RuntimeError(f"The sm90 floyd kernel could not start: {error.decode()}")


def prepared(
    problem: Problem,
    direction: int,
    args: FloydArgs,
    pairs: Sequence[Tensor],
    statistics: Sequence[Tensor | None],
) -> tuple[abi.AttnFloydCall, Sequence[Tensor], Sequence[Tensor | None]]:
    """A call that lacks only its stream, and the tensors that it points at. Some may be copies.

    A small graph's step waits for the host, so a repeated call fills in nothing but addresses. The
    problem fixes all else, except the strides of the output and its gradient.
    """
    key = ("sm90", direction, *map(Tensor.stride, pairs[5:7]))
    template, converts = problem.memo.get(key) or (None, True)
    terms = _score_terms(args) if converts else (args.mask, args.bias)
    addresses = [*map(Tensor.data_ptr, pairs)]
    if template and not functools.reduce(operator.or_, addresses) % calls.ALIGNMENT_BYTES:
        call = abi.AttnFloydCall.from_buffer_copy(template)
    else:
        usable, strides = zip(*map(addressable, pairs), strict=True)
        call = _without_addresses(problem, direction, args, strides, terms)
        if all(map(operator.is_, usable, pairs)):
            problem.memo[key] = bytes(call), terms[0] is not args.mask or terms[1] is not args.bias
        pairs, addresses = usable, [*map(Tensor.data_ptr, usable)]
    words = memoryview(call).cast("B").cast("Q")
    for word, address in zip(_PAIR_WORDS, addresses, strict=False):
        words[word] = address
    others = (*terms, args.seed, args.lengths, *statistics)
    for word, tensor in zip(_OTHER_WORDS, others, strict=False):
        if tensor is not None:
            words[word] = tensor.data_ptr()
    return call, pairs, others


def _without_addresses(
    problem: Problem,
    direction: int,
    args: FloydArgs,
    pair_strides: Sequence[tuple[int, ...]],
    terms: Sequence[Tensor | None],
) -> abi.AttnFloydCall:
    dtype, sizes = calls.DTYPES[problem.dtype], args.score_shape
    call = abi.AttnFloydCall(direction, dtype, problem.head_size, *sizes, args.q.get_device())
    call.scale, call.softcap = args.scale, args.softcap or 0
    call.keep_scale = 1 / (1 - args.dropout_p)
    call.drop_below = dropout.threshold(args.dropout_p)
    for name, strides in zip(_PAIR_TENSORS, pair_strides, strict=False):
        setattr(call, name, (None, strides))
    for name, term in zip(("mask", "bias"), terms, strict=True):
        if term is not None:
            setattr(call, name, (None, calls.strides_of(term)))
    call.lengths = (None, *calls.lengths_of(args.lengths)[1:])
    return call


def _score_terms(args: FloydArgs) -> tuple[Tensor | None, Tensor | None]:
    return (
        None if args.mask is None else score_term(args.mask, torch.bool),
        None if args.bias is None else score_term(args.bias, torch.float32),
    )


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


def score_term(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """A mask or bias as the kernel reads it."""
    if tensor.dtype == dtype and max(calls.strides_of(tensor)[2:]) <= MAX_NODE_STRIDE:
        return tensor
    return unexpanded(tensor).to(dtype, memory_format=torch.contiguous_format, copy=True)
