"""The softmax arithmetic that all ops share. It works in place on blocks of scores."""

import math

import torch
from torch import Tensor


def max_scores(device: torch.device) -> int:
    """Scores in one block: cache-sized on a CPU, enough to hide launches elsewhere."""
    return 1 << 20 if device.type == "cpu" else 1 << 25


def weights_(scores: Tensor, shift: Tensor) -> Tensor:
    """`exp(scores - shift)` for a shift per row, and 0 in an empty row, whose shift is `-inf`."""
    scores -= shift.masked_fill(shift == -math.inf, 0)[..., None]
    return scores.mul_(math.log2(math.e)).exp2_()  # On a CPU, up to twice as fast as exp.


def exponentiate_(scores: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Turn scores into weights that are not yet normalised; return divisor, LSE and maximum."""
    peak = scores.amax(-1)
    total = weights_(scores, peak).sum(-1)
    return total.masked_fill(total == 0, 1)[..., None], peak + total.log(), peak


def row_means(out: Tensor, grad_out: Tensor, grad_lse: Tensor | None) -> Tensor:
    """What the softmax's backward subtracts from each row of weight gradients."""
    means = (out * grad_out).sum(-1)
    return (means if grad_lse is None else means - grad_lse)[..., None]
