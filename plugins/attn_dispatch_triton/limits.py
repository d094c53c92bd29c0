"""Where the Triton kernels run, and how they multiply fp32. Nothing here imports Triton."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from attn_dispatch.plugin import Device, Kernel, Problem, Rank, Target, tf32_allowed

RANK = 100
TRITON_VERSIONS = ">=3.6"
DTYPES = (torch.float16, torch.bfloat16, torch.float32)
OLDEST_NVIDIA = 80  # the first with bf16 tensor cores and asynchronous copies
# The main loops fuse the scale into a subtraction, whose rounding overflows at scores near 2**29.
# Past this scale only small inputs are safe, so the kernels run only for those who ask for them.
LARGEST_SAFE_SCALE = 2.0**16
# After `reference`.
LAST_RANK = Rank(-1, f"a `scale` above {LARGEST_SAFE_SCALE:g} in size could overflow")
LARGEST_SCALE = 2.0**64  # It leaves as much of fp32's range to the products.


def interpreting() -> bool:
    """Whether Triton runs its kernels in Python, on the CPU."""
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


def targets() -> tuple[Target, ...]:
    gpus = (Target(type="cuda", vendor="nvidia"), Target(type="cuda", vendor="amd"))
    return (*gpus, Target(type="cpu", emulated=True)) if interpreting() else gpus


def nvidia_generation(device: Device) -> int:
    """90 for sm_90, and 0 for another vendor's device."""
    return int(device.architecture.removeprefix("sm_")) if device.vendor == "nvidia" else 0


def has_tensor_memory(device: Device) -> bool:
    """Whether products of 64 rows or more keep their sums in 512 columns of a memory apart."""
    return 100 <= nvidia_generation(device) < 120


def shared_objections(problem: Problem) -> Iterator[str]:
    if abs(scale := problem.args.scale) > LARGEST_SCALE:
        yield f"`scale` must be at most {LARGEST_SCALE:.2g} in size, got {scale:g}"
    device = problem.device
    if device.type == "cuda" and device.vendor == "nvidia":
        if nvidia_generation(device) < OLDEST_NVIDIA:
            yield f"needs sm_{OLDEST_NVIDIA} or newer, and {device.name} is {device.architecture}"
    elif device.type == "cpu" and problem.dtype == torch.bfloat16:
        yield "Triton's interpreter computes bfloat16 wrongly; use float16 or float32"


def triton_kernel(
    *, rank: int = RANK, check: Callable[[Problem], Iterable[str]] | None = None, **fields: Any
) -> Kernel:
    """A Kernel with the rank and limits that all here share; `check` adds its own objections."""

    def objections(problem: Problem) -> Iterator[str]:
        yield from shared_objections(problem)
        if check is not None:
            yield from check(problem)

    def rank_for(problem: Problem) -> int:
        return rank if abs(problem.args.scale) <= LARGEST_SAFE_SCALE else LAST_RANK

    shared: dict[str, Any] = {
        "rank": rank_for,
        "targets": targets(),
        "dtypes": DTYPES,
        "capturable": True,
        "requires": {"triton": TRITON_VERSIONS},
    }
    return Kernel(check=objections, **(shared | fields))


def dot_precision(problem: Problem) -> str:
    """The `input_precision` for `tl.dot`. For fp32 it follows a setting: ask on every call."""
    if problem.dtype != torch.float32 or problem.device.type == "cpu":
        return "ieee"
    if problem.device.vendor == "amd":
        # AMD's matrix cores multiply true fp32.
        return "ieee"
    # Three bf16 pieces hold all 24 bits of an fp32 number, and six tensor-core products of them
    # are much faster than one product on the scalar units.
    return "tf32" if tf32_allowed() else "bf16x6"
