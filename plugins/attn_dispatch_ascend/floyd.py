"""floyd on `npu_fused_floyd_attention`, with every size zero-padded to the vendor's alignment."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from attn_dispatch.plugin import FloydArgs, Problem, Result, Upstream
from attn_dispatch_ascend import conventions
from attn_dispatch_ascend.conventions import blanked, signed, vendor_scale
from attn_dispatch_ascend.limits import floyd_padded_sizes

_OPERANDS = ("q", "k_ij", "v_ij", "k_jk", "v_jk")


def _corner(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    return tensor[tuple(slice(size) for size in shape)]


def _padded(tensor: Tensor, *sizes: int) -> Tensor:
    """Contiguous, with the last three axes extended by zeros to `sizes`."""
    if tensor.shape[2:] == sizes:
        return tensor.contiguous()
    padded = tensor.new_zeros(*tensor.shape[:2], *sizes)
    _corner(padded, tensor.shape).copy_(tensor)
    return padded


class _Call:
    """What both directions hand to the vendor."""

    def __init__(self, args: FloydArgs) -> None:
        self.rows, self.columns, pivots, channels = floyd_padded_sizes(args)
        self.keys_and_values = (
            *(_padded(args.cleared(t), self.rows, pivots, channels) for t in args[1:3]),
            *(_padded(args.cleared(t), pivots, self.columns, channels) for t in args[3:5]),
        )
        self.channels = channels
        self.excluded: Tensor | None = None
        self.empty: Tensor | None = None
        batch, _, rows, columns, real_pivots = args.score_shape
        if args.mask is None and args.lengths is None and pivots == real_pivots:
            return
        # The vendor does not broadcast, so the mask is written out. Padded rows come out as
        # empty, which leaves them unmasked.
        visible = args.q.new_zeros(batch, 1, self.rows, 1, pivots, dtype=torch.bool)
        visible[:, :, :rows, :, :real_pivots] = (
            True if args.mask is None else args.mask[:, :1, :, :1]
        )
        if args.lengths is not None:
            visible &= ~args.padding(self.rows, pivots).mT
        self.excluded, empty = conventions.split_mask(visible)
        if args.lengths is not None:
            self.empty = empty[:, :, :rows] | args.padding(rows, columns)
        elif args.mask is not None:
            self.empty = empty[:, :, :rows]

    def like_q(self, tensor: Tensor) -> Tensor:
        return _padded(tensor, self.rows, self.columns, self.channels)


def forward(problem: Problem, args: FloydArgs, result: Result) -> None:
    call = _Call(args)
    max_lanes, sum_lanes, out = torch.ops.npu.npu_fused_floyd_attention(
        call.like_q(signed(args.cleared(args.q), args.scale)),
        *call.keys_and_values,
        atten_mask=call.excluded,
        scale_value=vendor_scale(args.scale),
    )
    max_lanes, sum_lanes = (_corner(t, result.lse.shape) for t in (max_lanes, sum_lanes))
    rows = conventions.from_vendor(_corner(out, args.q.shape), max_lanes, sum_lanes, call.empty)
    for buffer, values in zip(result, rows, strict=True):
        if buffer is not None:
            buffer.copy_(values)


def backward(
    problem: Problem,
    args: FloydArgs,
    result: Result,
    upstream: Upstream,
    grads: Mapping[str, Tensor],
) -> None:
    call = _Call(args)
    # An empty or padded row gets a query, an LSE and a gradient of 0. Its weights are then
    # finite, and all that it adds to any gradient is 0.
    lse = _padded(blanked(result.lse[..., None], call.empty), call.rows, call.columns, 1)
    padded_grads = torch.ops.npu.npu_fused_floyd_attention_backward(
        call.like_q(blanked(upstream.out, call.empty)),
        call.like_q(blanked(signed(args.q, args.scale), call.empty)),
        *call.keys_and_values,
        call.like_q(result.out),
        *conventions.statistics(lse),
        atten_mask=call.excluded,
        scale_value=vendor_scale(args.scale),
    )
    for name, padded in zip(_OPERANDS, padded_grads, strict=True):
        grad = _corner(padded, grads[name].shape)
        grads[name].copy_(signed(grad, args.scale) if name == "q" else grad)
