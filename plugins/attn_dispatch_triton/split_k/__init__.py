"""The `split_k` forward. Its backward is left to another backend."""

from __future__ import annotations

from collections.abc import Iterator

from attn_dispatch.plugin import Problem, lazy
from attn_dispatch_triton.limits import triton_kernel

# Positions within a row of the cache are 32-bit, with room for the overhang of the last split.
MOST_KEYS = 1 << 30


def _objections(problem: Problem) -> Iterator[str]:
    if (keys := problem.args.capacity) > MOST_KEYS:
        yield f"a row of the cache holds {keys} keys; at most {MOST_KEYS} are supported"


KERNELS = (
    triton_kernel(
        op="split_k",
        direction="forward",
        run=lazy("attn_dispatch_triton.split_k.forward:forward"),
        head_sizes=range(1, 257),
        options={"kv_lens", "kv_starts", "page_table", "causal", "num_splits", "return_lse"},
        deterministic=True,
        check=_objections,
    ),
)
