"""The error bounds that follow from a kernel's `Quantization` record.

Rounding queries and keys adds noise to each score. Rounding weights and values moves each term of
the output. `out` and `lse` let all terms err the same way at once, and `typical_out` lets them
cancel, except those that round alike.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from attn_dispatch import schedules
from attn_dispatch._contract.approximation import ErrorBounds, Quantization
from attn_dispatch.ops._formula import query_rows
from attn_dispatch.ops.block_sparse import BlockSparseArgs
from attn_dispatch.ops.sliding_tile import SlidingTileArgs
from attn_dispatch.testing._accuracy import DEVIATIONS

Args = BlockSparseArgs | SlidingTileArgs

_SCORES_AT_ONCE = 1 << 24
# A float's spacing is between a half and the whole of `eps` times its size.
_TYPICAL_SPACING = math.sqrt(0.375 / math.log(2))
# How far the mean of a sample of 64 may lie from that of all, in the tokens' standard deviations.
_SAMPLED_MEAN = 2 / math.sqrt(64)
# bf16 values lie on a grid, whose errors cancel between the signs until a mean shifts it. This much
# of a step stays, however many keys are averaged.
_SHIFTED_GRID = 1 / 200
# Fewer equal values in a channel than this many, and this share, are there by chance.
_FEWEST_REPEATS, _REPEATS_SHARE = 4, 1 / 128


class _Rounding(NamedTuple):
    """The error of each element."""

    most: Tensor
    variance: Tensor


class _Format(NamedTuple):
    relative_step: float
    least_step: float
    top: float

    @classmethod
    def of(cls, dtype: torch.dtype) -> "_Format":
        if not dtype.is_floating_point:
            return cls(0, 1, torch.iinfo(dtype).max)
        facts = torch.finfo(dtype)
        return cls(facts.eps, facts.smallest_normal * facts.eps, facts.max)

    def rounding(self, sizes: Tensor, largest: Tensor) -> _Rounding:
        """Of numbers of these sizes, under a scale that takes `largest` to the top."""
        step, least = self.relative_step * sizes, self.least_step / self.top * largest
        return _Rounding(
            step.maximum(least) / 2, (_TYPICAL_SPACING * step).maximum(least) ** 2 / 12
        )


class _Stored(NamedTuple):
    """Keys or values, by query head, with zeros for padding."""

    centered: Tensor
    size: Tensor
    """The magnitude of what is rounded."""
    error: _Rounding


def _valid_keys(args: Args) -> Tensor:
    """`[B or 1,1,keys,1]`."""
    if isinstance(args, BlockSparseArgs):
        args = args._replace(block_mask=torch.ones_like(args.block_mask[:1, :1]))
    else:
        args = args._replace(window=(args.tile_counts,))
    return schedules.visible(args, torch.zeros(1, dtype=torch.long, device=args.q.device)).mT


def _stored(
    tokens: Tensor, valid: Tensor, dtype: torch.dtype, centers: bool, scaled_over: tuple[int, ...]
) -> _Stored:
    def mean(of: Tensor) -> Tensor:
        return of.sum(2, keepdim=True) / valid.sum(2, keepdim=True).clamp(min=1)

    centered = tokens.where(valid, 0)
    size = centered.abs()
    if centers:
        centered = (centered - mean(centered)) * valid
        size = (centered**2 + _SAMPLED_MEAN**2 * mean(centered**2)).sqrt() * valid
    return _Stored(centered, size, _Format.of(dtype).rounding(size, size.amax(scaled_over, True)))


def _repeated(values: Tensor, valid: Tensor) -> Tensor:
    """Which values have so many equals in their channel that their errors add up."""
    channels = values.where(valid, math.inf).mT.contiguous()
    ordered = channels.sort().values
    equals = torch.searchsorted(ordered, channels, right=True)
    equals -= torch.searchsorted(ordered, channels)
    fewest = (valid.sum(2, keepdim=True) * _REPEATS_SHARE).clamp(min=_FEWEST_REPEATS)
    return (equals.mT >= fewest) & valid


def _bounds(
    rule: Quantization, scores: Tensor, noise: Tensor, values: _Stored, repeated: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """`noise` is the standard deviation of each score's error."""

    def log_total(logits: Tensor) -> Tensor:
        return logits.logsumexp(-1, keepdim=True).nan_to_num(neginf=0)

    def total(terms: Tensor) -> Tensor:
        return terms.sum(-1, keepdim=True)

    logs = scores - log_total(scores)
    weights, high, low = logs.exp(), logs + DEVIATIONS * noise, logs - DEVIATIONS * noise
    rise, fall = log_total(high), log_total(low)
    most, least = (high - fall).clamp(max=0).exp(), (low - rise).exp()
    stored = _Format.of(rule.weights)._replace(top=rule.largest_weight)
    out, v = weights @ values.centered, values.centered

    rounded = stored.rounding(most, most.amax(-1, keepdim=True)).most.minimum(most)
    moved = (most - weights).maximum(weights - least) + rounded
    out_bound = moved @ values.size + total(moved) * out.abs() + most @ values.error.most
    # The row's sum may be that of the rounded weights.
    lost = total(stored.rounding(weights, weights.amax(-1, keepdim=True)).most.minimum(weights))
    lse_bound = rise.maximum(-fall) - (-lost).log1p()

    # Where the noise is large, a key of no weight can overtake the first.
    swing = torch.zeros_like(weights)
    for times in (1, DEVIATIONS / 2, DEVIATIONS):
        swing = swing.maximum(((logs + times * noise).clamp(max=0).exp() - weights) / times)
    swing, rounding = swing**2, stored.rounding(weights, weights.amax(-1, keepdim=True))
    variance = (swing @ v**2 - 2 * out * (swing @ v) + total(swing) * out**2).clamp(min=0)
    variance += rounding.variance.minimum(weights**2) @ values.size**2
    variance += weights**2 @ values.error.variance
    # These do not cancel: weights that are nearly equal or vanish, and values that are equal.
    variance += (_TYPICAL_SPACING * stored.relative_step * out) ** 2 / 12
    vanishing = weights * (weights <= rounding.most)
    variance += ((vanishing @ v).abs() + total(vanishing) * out.abs()) ** 2
    variance += (weights @ (values.error.most * repeated)) ** 2
    variance += ((swing + rounding.variance.minimum(weights**2)).sqrt() @ (v * repeated)) ** 2
    if rule.centers_values:
        bias = _SHIFTED_GRID * _Format.of(rule.values).relative_step
        variance += (bias * (weights @ values.size)) ** 2
    return out_bound, lse_bound[..., 0], variance.sqrt()


def quantization_bounds(rule: Quantization, args: Args, rows: Tensor | None = None) -> ErrorBounds:
    """For the queries numbered `rows`, by default all. `args` holds its values in fp64."""
    group, valid = args.q.shape[1] // args.k.shape[1], _valid_keys(args)
    k, v = (tensor.repeat_interleave(group, 1) for tensor in (args.k, args.v))
    keys = _stored(k, valid, rule.queries_and_keys, rule.centers_keys, (2, 3))
    values, repeated = (
        _stored(v, valid, rule.values, rule.centers_values, (2,)),
        _repeated(v, valid),
    )
    parts = []
    for part in query_rows(args.q, rows).split(max(1, _SCORES_AT_ONCE // k.shape[:3].numel())):
        q = args.q[:, :, part] * args.scale
        q_error = _Format.of(rule.queries_and_keys).rounding(q.abs(), q.abs().amax(3, keepdim=True))
        noise = (q_error.variance @ keys.size.mT**2 + q**2 @ keys.error.variance.mT).sqrt()
        scores = (q @ keys.centered.mT).masked_fill(~schedules.visible(args, part), -math.inf)
        parts.append(_bounds(rule, scores, noise, values, repeated))
    return ErrorBounds(*(torch.cat(pieces, 2) for pieces in zip(*parts, strict=True)))
