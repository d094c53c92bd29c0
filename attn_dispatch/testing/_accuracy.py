"""The accuracy rule. Tolerances live here and nowhere else.

Against fp64, a result may err twice as much as the plain formula in the same dtype, plus a few
roundings of the result and of the terms that cancel in it. That holds both for the largest error
and for the root mean square. An approximate kernel may add the errors that its rule states.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from attn_dispatch._contract.tensors import accumulation_dtype

PLAIN_FACTOR = 2
ROUNDINGS = 3
"""In the inputs' dtype: of the weights, of the saved output, and of the result."""
EXPONENT_ROUNDINGS = 8
"""In the accumulation dtype, at the size of the logits: `exp` turns them into relative errors."""
TYPICAL_FACTOR = 1.25
"""How far an approximate kernel may exceed the typical error that its rule states."""
DEVIATIONS = 6
"""How many times its typical error any one score, or any one query, may have by chance."""
QUERIES_IN_RUN = 64
"""The typical error binds every run of this many queries, so that a local fault is not diluted."""


class Expected(NamedTuple):
    exact: Tensor
    plain: Tensor
    cancelling: Tensor | None
    """For a gradient: the size of the terms that cancel in it."""
    dtype: torch.dtype
    """The precision that the result is entitled to."""
    largest_logit: float
    stated: Tensor | None = None
    """For an approximate kernel: what each element may err by on top."""
    typical: Tensor | None = None
    """For its output: the root mean square of each element's error over many roundings."""


def _norms(*tensors: Tensor) -> dict[str, list[float]]:
    """By measure. They come from the device at once: a wait is slow on a card that is shared."""
    rows = torch.stack(torch.broadcast_tensors(*tensors)).reshape(len(tensors), -1)
    largest, rms = torch.stack([rows.abs().amax(1), rows.square().mean(1).sqrt()]).tolist()
    return {"largest": largest, "rms": rms}


def assert_typical(name: str, error: Tensor, typical: Tensor, roundings: Tensor) -> None:
    """`roundings` is what an exact kernel may err by. All are `[..., queries, channels]`."""
    by_query = torch.stack([t.expand_as(error).norm(dim=-1) for t in (error, typical, roundings)])
    runs = pad(by_query, (0, -by_query.shape[-1] % QUERIES_IN_RUN))
    runs = runs.unflatten(-1, (-1, QUERIES_IN_RUN))
    for groups in (runs, by_query.flatten(1)):
        found, stated, exact = groups.norm(dim=-1)
        allowed = (TYPICAL_FACTOR * stated).hypot(DEVIATIONS * groups[1].amax(-1)) + exact
        if not bool((found <= allowed).all()):
            at = torch.unravel_index((found - allowed).argmax(), found.shape) if found.ndim else ()
            first = [*map(int, at[:-1]), int(at[-1]) * QUERIES_IN_RUN] if at else None
            where = f"the {QUERIES_IN_RUN} queries from {first}" if first else "all queries"
            raise AssertionError(
                f"{name} errs by {float(found[at]):.3g} (in norm, over {where}), over the allowed "
                f"{float(allowed[at]):.3g}; its rule makes {float(stated[at]):.3g} typical"
            )


def assert_accurate(name: str, result: Tensor, expected: Expected) -> None:
    exact = expected.exact
    if result.shape != exact.shape:
        raise AssertionError(f"{name} has shape {list(result.shape)}, not {list(exact.shape)}")
    if exact.numel() == 0:
        return
    result = result.detach().to(exact.device).double()
    finite = exact.isfinite()
    misplaced = torch.where(finite, ~result.isfinite(), result != exact)
    if bool(misplaced.any()):
        at = tuple(misplaced.nonzero()[0].tolist())
        raise AssertionError(
            f"{name}{list(at)} is {float(result[at])}, not {float(exact[at]):.4g} "
            f"({int(misplaced.sum())} such elements: unwritten, overflowed or leaked from padding)"
        )
    precision, sums = torch.finfo(expected.dtype), torch.finfo(accumulation_dtype(expected.dtype))
    roundings = ROUNDINGS * precision.eps + EXPONENT_ROUNDINGS * sums.eps * (
        1 + expected.largest_logit
    )
    exact = exact.masked_fill(~finite, 0)
    error = (result - exact).masked_fill(~finite, 0)
    # Where the plain formula itself overflows, it sets no bar.
    plain_error = (expected.plain.double() - exact).nan_to_num(0, 0, 0)
    floor, beyond = ROUNDINGS * precision.smallest_normal * precision.eps, ""
    if expected.typical is not None:
        sizes = exact.abs() + (0 if expected.cancelling is None else expected.cancelling)
        own = PLAIN_FACTOR * plain_error.abs() + roundings / 2 * sizes + floor
        assert_typical(name, error, expected.typical, own)
    if expected.stated is not None:
        error, beyond = (error.abs() - expected.stated).clamp(min=0), " more than its rule states"
    terms = exact.new_zeros(()) if expected.cancelling is None else expected.cancelling
    norms = _norms(error, plain_error, exact, terms)
    for measure, (found, plain, size, cancelling) in norms.items():
        allowed = PLAIN_FACTOR * plain + roundings / 2 * (size + cancelling) + floor
        if not found <= allowed:
            worst = [int(i) for i in torch.unravel_index(error.abs().argmax(), error.shape)]
            raise AssertionError(
                f"{name} errs by {found:.3g}{beyond} ({measure}; worst at {worst}), over the "
                f"allowed {allowed:.3g}; the plain formula errs by {plain:.3g}"
            )


def assert_zero(name: str, result: Tensor, where: Tensor, why: str) -> None:
    nonzero = result.detach().to(where.device) != 0
    if bool((nonzero & where.reshape(where.shape + (1,) * (result.ndim - where.ndim))).any()):
        raise AssertionError(f"{name} is not exactly 0 {why}")


def largest_logit(lse: Tensor) -> float:
    return float(lse.detach().masked_fill(lse == -math.inf, 0).abs().max()) if lse.numel() else 0.0
