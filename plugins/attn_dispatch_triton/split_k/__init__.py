"""The `split_k` forward. Its backward is left to another backend."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from attn_dispatch.plugin import Problem, lazy
from attn_dispatch_triton.limits import nvidia_generation, triton_kernel

# Positions within a row of the cache are 32-bit, with room for the overhang of the last split.
MOST_KEYS = 1 << 30
# The sizes of keys and of values. In 16 bits they are those of MLA with its projections absorbed.
LARGEST_HEADS = {2: (576, 512), 4: (256, 256)}
OLDEST_FP8 = 89
# Scores are divided by the softcap and multiplied by it, in fp32.
SOFTCAPS = 2.0**-64, 2.0**64

_OPTIONS = frozenset(
    {"kv_lens", "kv_starts", "page_table", "causal", "num_splits", "return_lse"}
    | {"window", "softcap", "bias", "sinks"}
    | {"fp8_cache", "k_scale", "v_scale", "value_head_size"}
)


def _objections(problem: Problem) -> Iterator[str]:
    args, device = problem.args, problem.device
    if (keys := args.capacity) > MOST_KEYS:
        yield f"a row of the cache holds {keys} keys; at most {MOST_KEYS} are supported"
    for name, most in zip("kv", LARGEST_HEADS.get(problem.dtype.itemsize, ()), strict=False):
        if (size := getattr(args, name).shape[3]) > most:
            yield f"`{name}` has head size {size}; in {problem.dtype} at most {most} fits the chip"
    least, most_cap = SOFTCAPS
    if args.softcap is not None and not least <= args.softcap <= most_cap:
        yield f"`softcap` must be from {least:.2g} to {most_cap:.2g}, got {args.softcap:g}"
    if "fp8_cache" in problem.options and 0 < nvidia_generation(device) < OLDEST_FP8:
        yield (
            f"converting an fp8 cache needs sm_{OLDEST_FP8} or newer, "
            f"and {device.name} is {device.architecture}"
        )
    single = torch.finfo(torch.float32)
    for name in ("k_scale", "v_scale"):
        scale = getattr(args, name)
        if isinstance(scale, float) and scale and not single.tiny <= abs(scale) <= single.max:
            yield f"`{name}` must be within the range of float32, got {scale:g}"


KERNELS = (
    triton_kernel(
        op="split_k",
        direction="forward",
        run=lazy("attn_dispatch_triton.split_k.forward:forward"),
        head_sizes=range(1, LARGEST_HEADS[2][0] + 1),
        options=_OPTIONS,
        deterministic=True,
        check=_objections,
    ),
)
