"""The conformance cases of the built-in ops, one module each."""

from collections.abc import Iterable
from typing import Any

from attn_dispatch._contract.case import Case
from attn_dispatch._contract.spec import OpSpec
from attn_dispatch.testing.cases import (
    block_sparse,
    floyd,
    floyd_batches,
    sliding_chunk_2d,
    sliding_tile,
    split_k,
    split_k_options,
)

_BUILT_IN = {
    "floyd": lambda: (*floyd.cases(), *floyd_batches.cases()),
    "block_sparse": block_sparse.cases,
    "sliding_tile": sliding_tile.cases,
    "sliding_chunk_2d": sliding_chunk_2d.cases,
    "split_k": lambda: (*split_k.cases(), *split_k_options.cases()),
}


def cases_of(spec: OpSpec[Any]) -> Iterable[Case]:
    return _BUILT_IN.get(spec.name, spec.cases)()
