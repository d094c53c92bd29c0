"""What the axes of each op's tensors mean, and which of them a mesh may split.

One letter names each axis, counted from the last, since leading axes may be left out:

    b  batch rows        h  query heads      g  key heads, each serving a group of query heads
    s  tokens, which an all-to-all trades for heads
    t  a cache's tokens, or the slots of each page          p  a cache's pages
    i  floyd's rows      k  its columns      j  the pivots of `k_jk` and `v_jk`
    .  an axis that is never split
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from attn_dispatch._contract.kernel import Problem

# Sharding an axis asks for this split of the work.
SPLIT_OF = {"b": "b", "h": "h", "g": "h", "s": "s", "t": "t", "p": "p", "i": "i", "j": "i"}
# These stay sharded until the op's own collective, which runs in a single group.
EXCHANGED = "sj"
# Ranks hold parts of each query's keys, and merge their results.
MERGED = "tp"


@dataclass(frozen=True)
class OpAxes:
    tensors: Mapping[str, str]
    """The first one that is sharded on a mesh dimension decides what that dimension splits."""
    anchored: tuple[str, ...]
    """Too large to gather without being asked."""
    options: Collection[str]
    """The other options and the traits that stay right when the work is split. A call with one
    that is not listed is refused."""
    gathers_key_heads: bool = True
    """Whether key heads that lie on another rank than their queries are fetched."""
    per_head_options: tuple[str, ...] = ()

    def require(self, problem: Problem) -> None:
        for name in sorted(problem.options - {*self.tensors, *self.options, "return_lse"}):
            raise NotImplementedError(
                f"{problem.op}: a call on DTensors does not support `{name}`. Call it on each "
                "rank's `.to_local()`."
            )


def _tiled(
    options: Collection[str], per_head_options: tuple[str, ...] = (), **others: str
) -> OpAxes:
    tensors = {"q": "bhs.", "k": "bgs.", "v": "bgs.", **others}
    return OpAxes(tensors, ("q", "k", "v"), options, per_head_options=per_head_options)


def _decoding(cache: str) -> OpAxes:
    rows = {"kv_lens": "b", "kv_starts": "b", "page_table": "b."}
    terms = {"bias": "bh..", "sinks": "h", "k_scale": "g", "v_scale": "g"}
    options = {"causal", "num_splits", "window", "softcap", "fp8_cache", "value_head_size"}
    return OpAxes(
        {"k": cache, "v": cache, "q": "bh..", **rows, **terms}, ("k", "v"), options, False
    )


_PAIRS = {"q": "bhik.", "k_ij": "bhi..", "v_ij": "bhi..", "k_jk": "bhjk.", "v_jk": "bhjk."}
_PAGED = _decoding("pgt.")
_OPS = {
    "floyd": OpAxes(
        {**_PAIRS, "mask": "bhik.", "bias": "bhik.", "lengths": "b"},
        tuple(_PAIRS),
        {"softcap", "dropout_p", "return_stats"},
    ),
    "block_sparse": _tiled({"block_size"}, block_mask="bh..", kv_block_sizes="b."),
    "sliding_tile": _tiled({"text_first"}, ("window",), text_len="b"),
    "sliding_chunk_2d": _tiled(
        {"mode", "num_global"}, rel_bias="h..", global_bias="h.", neighbor="."
    ),
    "split_k": _decoding("bgt."),
}


def axes_of(op: str, named: Mapping[str, Any]) -> OpAxes:
    if op not in _OPS:
        raise NotImplementedError(
            f"{op}: only the built-in ops take DTensors. Call it on each rank's `.to_local()`."
        )
    return _OPS[op] if named.get("page_table") is None else _PAGED
