"""The conformance cases of the built-in ops, one module each."""

from collections.abc import Iterable
from typing import Any

from attn_dispatch._contract.case import Case
from attn_dispatch._contract.spec import OpSpec
from attn_dispatch.testing.cases import (
    block_sparse,
    eight_bits,
    floyd,
    floyd_batches,
    sliding_chunk_2d,
    sliding_tile,
    split_k,
    split_k_options,
)

_BUILT_IN = {
    "floyd": lambda: (*floyd.cases(), *floyd_batches.cases()),
    "block_sparse": lambda: (*block_sparse.cases(), *eight_bits.cases("block_sparse")),
    "sliding_tile": lambda: (*sliding_tile.cases(), *eight_bits.cases("sliding_tile")),
    "sliding_chunk_2d": sliding_chunk_2d.cases,
    "split_k": lambda: (*split_k.cases(), *split_k_options.cases()),
}


def cases_of(spec: OpSpec[Any]) -> Iterable[Case]:
    return _BUILT_IN.get(spec.name, spec.cases)()
