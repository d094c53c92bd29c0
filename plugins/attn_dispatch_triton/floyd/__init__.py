"""Pivotal attention as stages of matrix products that meet in a bounded workspace."""

import functools
from collections.abc import Iterator

import torch

from attn_dispatch.plugin import Problem, lazy
from attn_dispatch_triton.limits import RANK, triton_kernel

_OPTIONS = frozenset({"mask", "bias", "softcap", "dropout_p", "lengths", "grad:bias"})
# Scores are divided by the softcap and multiplied by it, in fp32.
SOFTCAPS = 2.0**-64, 2.0**64


def _objections(problem: Problem) -> Iterator[str]:
    softcap, (least, most) = problem.args.softcap, SOFTCAPS
    if softcap is not None and not least <= softcap <= most:
        yield f"`softcap` must be from {least:.2g} to {most:.2g}, got {softcap:g}"


_kernel = functools.partial(
    triton_kernel, op="floyd", head_sizes=range(1, 129), deterministic=True, check=_objections
)
# Rounding the k_jk scores saves up to a third of the forward's workspace traffic. The LSE then
# belongs to those rounded scores, so it is never handed out.
_fast = functools.partial(
    _kernel,
    name="fast",
    dtypes=(torch.float16, torch.bfloat16),
    options=_OPTIONS,
    private_lse=True,
)
_exact = functools.partial(
    _kernel, name="exact", rank=RANK - 10, options=_OPTIONS | {"return_lse", "return_stats"}
)

KERNELS = (
    _fast(direction="forward", run=lazy(f"{__name__}.forward:fast")),
    _fast(direction="backward", run=lazy(f"{__name__}.backward:fast")),
    _exact(direction="forward", run=lazy(f"{__name__}.forward:exact")),
    _exact(direction="backward", run=lazy(f"{__name__}.backward:exact")),
)
