"""Whether two kernels gave the same results, judged by small sketches of them.

This finds a kernel that is wrong on a user's data. The accuracy rule is the conformance suite's.
"""

import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm

from attn_dispatch._contract.approximation import Quantization
from attn_dispatch._contract.kernel import Kernel
from attn_dispatch._contract.spec import OpSpec
from attn_dispatch._contract.tensors import accumulation_dtype, tf32_allowed

OUT, LSE = "the output", "the LSE"
LARGEST_LOGIT = 1e4
"""Where the accuracy rule's range ends."""

_PROJECTIONS = 8
_ELEMENTS_AT_ONCE = 1 << 23
_LOOSEST = 0.5
_MOST_LEVERAGE = 100.0  # Padding may hold any number.
_EIGHT_BITS = Quantization(
    queries_and_keys=torch.float8_e4m3fn, weights=torch.float8_e4m3fn, values=torch.float8_e4m3fn
)

Sketches = Mapping[str, Tensor]


def _pieces(tensor: Tensor) -> Iterator[Tensor]:
    """Views of whole rows, in order."""
    if tensor.numel() <= _ELEMENTS_AT_ONCE or tensor.ndim == 1:
        yield tensor
    elif (count := _ELEMENTS_AT_ONCE // tensor[0].numel()) > 0:
        yield from tensor.split(count)
    else:
        for part in tensor:
            yield from _pieces(part)


def sketch(tensor: Tensor) -> Tensor:
    """Each row as a few sums with random signs, which keep its length and its distance from others.

    So a wrong row shows, although no kernel's results are kept while the next one runs.
    """
    tensor, dtype = torch.atleast_1d(tensor), accumulation_dtype(tensor.dtype)
    size = tensor.shape[-1]
    if size <= _PROJECTIONS:
        return tensor.to(dtype).reshape(math.prod(tensor.shape[:-1]), size)
    source = torch.Generator("cpu").manual_seed(0)
    signs = torch.randint(2, (size, _PROJECTIONS), generator=source, device="cpu") * 2 - 1
    signs = (signs.to(dtype) / math.sqrt(_PROJECTIONS)).to(tensor.device)
    return torch.cat([(p.to(dtype) @ signs).reshape(-1, _PROJECTIONS) for p in _pieces(tensor)])


def is_finite(sketches: Sketches) -> bool:
    """But for the LSE of empty rows."""
    return all(
        bool((rows < math.inf if name == LSE else rows.isfinite()).all())
        for name, rows in sketches.items()
    )


def beyond_the_range(lse: Tensor) -> Tensor:
    """Rows whose gradients mean little, such as those hidden by a bias of -1e9."""
    return lse.isfinite() & (lse.abs() > LARGEST_LOGIT)


def largest_logit(lse: Tensor) -> float:
    return float(lse.nan_to_num(0, 0, 0).masked_fill(beyond_the_range(lse), 0).abs().max())


def _extent(tensor: Tensor) -> tuple[float, float]:
    """The root mean square of the rows' lengths, and the largest element. Padding may be NaN."""
    length = peak = 0.0
    for piece in _pieces(tensor) if tensor.numel() else ():
        piece = piece.to(accumulation_dtype(piece.dtype)).nan_to_num(0, 0, 0)
        length = math.hypot(length, float(vector_norm(piece)))
        peak = max(peak, float(vector_norm(piece, math.inf)))
    return length / math.sqrt(max(math.prod(tensor.shape[:-1]), 1)), peak


def gradient_terms(spec: OpSpec[Any], args: Any, out: Tensor, grad_out: Tensor) -> float:
    """The size of the terms of a gradient's row, whose roundings stay where the terms cancel.

    They do wherever keys or values share an offset, as after a projection with a bias.
    """
    scoring = (getattr(args, name) for name in spec.names("value") if not name.startswith("v"))
    longest = max((_extent(tensor)[0] for tensor in scoring if tensor is not None), default=0.0)
    leverage = max(1.0, min(_MOST_LEVERAGE, abs(getattr(args, "scale", 1.0)) * longest))
    return leverage * _extent(out)[0] * _extent(grad_out)[0] / math.sqrt(max(out.shape[-1], 1))


class Allowance(NamedTuple):
    relative: float
    out: float = 0.0
    """On top, for the length of the error in a row of the output."""
    lse: float = 0.0


def _step(dtype: torch.dtype) -> float:
    # Integers share a scale, so a typical one has fewer bits than the largest.
    return torch.finfo(dtype).eps if dtype.is_floating_point else 8 / torch.iinfo(dtype).max


def allowance(
    kernel: Kernel, spec: OpSpec[Any], args: Any, logit: float, is_small: bool
) -> Allowance:
    """How far the kernel may be from an exact one, where scores reach `logit`."""
    dtype, rule = args[0].dtype, kernel.error_rule
    step = torch.finfo(dtype).eps
    if dtype == torch.float32 and args[0].is_cuda and tf32_allowed():
        step = 2 * torch.finfo(torch.float16).eps
    # `exp` turns a rounding of a score into a relative error of its weight.
    relative = step * (2 + logit / 4) + 64 * torch.finfo(accumulation_dtype(dtype)).eps * (
        4 + logit
    )
    if callable(rule) and is_small:
        values = {n: t.double() for n in spec.names("value") if (t := getattr(args, n)) is not None}
        bounds = rule(args._replace(**values))
        out, lse = (float(bound.nan_to_num(0, 0, 0).max()) for bound in bounds[:2])
        length = math.sqrt(spec.result_shape(args._asdict())[-1])
        return Allowance(min(_LOOSEST, relative), 2 * out * length, lse)
    if rule is not None:  # A function may hold all scores in fp64, which only small calls afford.
        formats = rule if isinstance(rule, Quantization) else _EIGHT_BITS
        relative += (_step(formats.weights) + _step(formats.values)) / 2
        relative += _step(formats.queries_and_keys) * logit / 8
        if not formats.queries_and_keys.is_floating_point:
            # One large channel sets the step of all, and need not show in the scores.
            (q_length, q_peak), (k_length, k_peak) = _extent(args.q), _extent(args.k)
            spread = abs(args.scale) * (q_peak * k_length + k_peak * q_length)
            relative += spread / torch.iinfo(formats.queries_and_keys).max / 2
    return Allowance(min(_LOOSEST, relative))


def _sizes(rows: Tensor) -> tuple[float, float]:
    """The root mean square of the rows' lengths, and the largest."""
    rows = rows.nan_to_num(0, 0, 0)
    if not rows.numel() or not (peak := float(rows.abs().max())):
        return 0.0, 0.0
    lengths = vector_norm(rows / peak, dim=-1)
    return peak * float(lengths.square().mean().sqrt()), peak * float(lengths.max())


def difference(
    own: Sketches, other: Sketches, allowed: Allowance, alike: Collection[str], least: float
) -> str:
    """What tells the two apart, or "".

    A gradient can cancel to nothing, and keep the roundings of its terms. So it is taken to be
    nearly as large as those named in `alike`, and no smaller than `least`.
    """
    scales = [_sizes(other[name]) for name in alike if name in other]
    floors = [max([least, *(sizes[n] / 4 for sizes in scales)]) for n in range(2)]
    for name in (name for name in own if name in other):
        a, b = own[name], other[name]
        judged = a.isfinite().all(-1) & b.isfinite().all(-1)
        if bool((a.isfinite().all(-1) != b.isfinite().all(-1)).any()):
            return f"{name} is NaN or infinite in other rows"
        if LSE in own and LSE in other:
            judged &= ~(beyond_the_range(own[LSE]) & beyond_the_range(other[LSE]))[:, 0]
        errors = _sizes((a - b).masked_fill(~judged[:, None], 0))
        sizes = (1.0, 1.0) if name == LSE else tuple(map(max, _sizes(b), floors))
        extra = {OUT: allowed.out, LSE: allowed.lse}.get(name, 0.0)
        for error, size, factor in zip(errors, sizes, (1, 3), strict=True):
            if not error <= factor * allowed.relative * size + extra:
                return f"{name} differs by {error:.2g}, where its size is {size:.2g}"
    return ""
