"""The softmax arithmetic that all ops share. It works in place on blocks of scores."""

import functools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.linalg import vector_norm

# How many roundings, at the size of a score and of its terms, two backends' LSEs may differ by.
_LSE_ROUNDINGS = 8
# And how many in the output's dtype their outputs may differ by besides.
_OUT_ROUNDINGS = 2


def max_scores(device: torch.device) -> int:
    """Scores in one block: cache-sized on a CPU, enough to hide launches elsewhere."""
    return 1 << 20 if device.type == "cpu" else 1 << 25


def broadcast_part(term: Tensor, block: Sequence[slice]) -> Tensor:
    """What a block of scores takes of a mask or bias that broadcasts to all of them."""
    spans = zip(block, term.shape, strict=True)
    return term[tuple(span if size > 1 else slice(None) for span, size in spans)]


def weights_(scores: Tensor, shift: Tensor) -> Tensor:
    """`exp(scores - shift)` for a shift per row, and 0 in an empty row, whose shift is `-inf`."""
    scores -= shift.masked_fill(shift == -math.inf, 0)[..., None]
    return scores.mul_(math.log2(math.e)).exp2_()  # On a CPU, up to twice as fast as exp.


def peak_and_total_(scores: Tensor) -> tuple[Tensor, Tensor]:
    """Turn scores into weights that are not yet normalised; return their maximum and the sum."""
    peak = scores.amax(-1)
    return peak, weights_(scores, peak).sum(-1)


def exponentiate_(scores: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The same for a forward; return divisor, LSE and maximum."""
    peak, total = peak_and_total_(scores)
    return total.masked_fill(total == 0, 1)[..., None], peak + total.log(), peak


def term_sizes(weights: Tensor, q: Tensor, k: Tensor) -> Tensor:
    """Each row's weighted sum of `|q| . |k|`. Scores that cancel are rounded at that size."""
    return (weights @ k.abs()).mul_(q.abs()).sum(-1)


class RowGradients:
    """The backward of a softmax whose weights `exp(score - peak)` add up to `total` in each row.

    The forward may have rounded its scores differently. With its LSE and output, the score
    gradients of a row would not add up to 0, and whatever all keys have in common would magnify
    the rest. So a row is normalised and averaged by its own weights. The given LSE and output count
    only where they show that the row was merged with other keys.

    `sizes` gives the rows' `term_sizes`, which cost a matrix product.
    """

    def __init__(
        self,
        peak: Tensor,
        total: Tensor,
        sizes: Callable[[], Tensor],
        forward: tuple[Tensor, Tensor],
        upstream: tuple[Tensor, Tensor | None],
    ) -> None:
        (out, lse), (grad_out, grad_lse) = forward, upstream
        self._divisor = total.masked_fill(total == 0, 1)
        log_share = peak - lse + self._divisor.log()
        self._rounding = _LSE_ROUNDINGS * torch.finfo(lse.dtype).eps
        self._lse, self._sizes = lse, functools.cache(sizes)
        self._merged = self._exceeds_rounding(-log_share)
        self.factor = torch.where(self._merged, log_share.exp(), 1) / self._divisor
        """What turns the weights into probabilities."""
        self.grad_out = grad_out * self.factor[..., None]
        """It carries `factor`, which saves a pass over the weights."""
        self._out = out
        self._grad_lse = 0 if grad_lse is None else grad_lse * self.factor

    def _exceeds_rounding(self, change: Tensor) -> Tensor:
        """The rows in which no rounding of the scores explains this relative `change`."""
        slack = self._rounding * (1 + self._lse.abs())
        exceeds = change > slack
        if exceeds.is_cpu and not exceeds.any():  # Elsewhere, looking would synchronise.
            return exceeds
        return change > slack + self._rounding * self._sizes() / self._divisor

    def means(self, weighted_sums: Tensor) -> Tensor:
        """What to subtract from weight gradients, given their sums under the weights."""
        out = self._out.to(weighted_sums.dtype)
        own, given = weighted_sums / self._divisor, (out * self.grad_out).sum(-1)
        size = vector_norm(out, dim=-1) * vector_norm(self.grad_out, dim=-1)
        change = ((given - own).abs() / size).nan_to_num_(posinf=0)  # A tiny norm underflows.
        # Keys whose weight is too small to move the LSE can still move the output.
        moved = self._exceeds_rounding(change - _OUT_ROUNDINGS * torch.finfo(self._out.dtype).eps)
        return (torch.where(self._merged | moved, given, own) - self._grad_lse)[..., None]

    def grad_scores_(self, weights: Tensor, grad_weights: Tensor) -> Tensor:
        """For whole rows, in the memory of `grad_weights`, which come from `self.grad_out`."""
        grad_weights *= weights
        return grad_weights.addcmul_(weights, self.means(grad_weights.sum(-1)), value=-1)
