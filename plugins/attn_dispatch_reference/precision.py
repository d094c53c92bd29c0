"""The dtype that the kernels compute in, and the options that are too extreme for any."""

import math
from collections.abc import Iterator
from typing import Any

import torch

from attn_dispatch.plugin import Problem, accumulation_dtype

# Each leaves a factor of 2**64 of its dtype's range to the products of queries and keys.
FP32_FACTOR, FP64_FACTOR = 2.0**64, 2.0**960


def _factors(args: Any) -> dict[str, float]:
    """The most by which each option can enlarge a number. Scores are divided by a softcap, too."""
    factors = {"scale": abs(args.scale)}
    if softcap := getattr(args, "softcap", None):
        factors["softcap"] = max(softcap, 1 / softcap)
    for name in ("k_scale", "v_scale"):
        if isinstance(scale := getattr(args, name, None), float):
            factors[name] = abs(scale)
    return factors


def working_dtype(args: Any) -> torch.dtype:
    wide = max(_factors(args).values()) > FP32_FACTOR
    return torch.float64 if wide else accumulation_dtype(args.q.dtype)


def split_scale(args: Any) -> tuple[float, float]:
    """The factors of the queries and of their products.

    Under a cap the scores near 0 decide, and their terms may be huge, so queries are not rounded.
    """
    if args.softcap is None:
        return args.scale, 1.0
    fraction, exponent = math.frexp(args.scale)
    return 2.0**exponent, fraction


def objections(problem: Problem) -> Iterator[str]:
    bits, most = (32, FP32_FACTOR) if problem.device.type == "mps" else (64, FP64_FACTOR)
    for name, factor in _factors(problem.args).items():
        if factor > most:
            yield f"`{name}` is {getattr(problem.args, name):g}, which overflows fp{bits} scores"
