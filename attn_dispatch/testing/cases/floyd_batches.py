"""Conformance cases for floyd as models train it: padded batches, learned biases, small graphs."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from attn_dispatch._contract.case import Case, Maker
from attn_dispatch.testing.cases._common import BRAIN, HALF, SINGLE
from attn_dispatch.testing.cases.floyd import (
    holed_bias,
    operands,
    padded_pairs,
    padding_mask,
    projected,
    with_lengths,
    with_options,
)


def _ragged(
    name: str, build: Callable[[Maker], dict[str, Any]], lengths: Sequence[int], **case: Any
) -> Case:
    def padded(make: Maker) -> dict[str, Any]:
        return with_lengths(build(make), make.ints(lengths))

    return Case(f"lengths_{name}", padded, padded_queries=padded_pairs, **case)


def _changing_lengths(make: Maker) -> dict[str, Any]:
    lengths = make.ints([3, 18, 0] if make.second else [18, 5, 17])
    return with_lengths(projected(make, 3, 1, 18, 64), lengths)


def _lengths_cases() -> Iterator[Case]:
    half = {"dtypes": (HALF,)}
    yield Case("lengths", _changing_lengths, quick=True, replay=True)
    yield _ragged("nan_gradient", lambda m: projected(m, 3, 2, 7, 64), [4, 0, 1], lse_gradient=True)
    yield _ragged("unequal_axes", lambda m: operands(m, 4, 1, 3, 9, 21), [2, 5, 13, 21], **half)
    yield _ragged("long_rows", lambda m: operands(m, 3, 1, 131, 2, 5, 32), [131, 65, 3], **half)
    yield _ragged("long_columns", lambda m: operands(m, 3, 1, 2, 131, 5), [128, 64, 1], **half)
    yield _ragged("many_pivots", lambda m: operands(m, 3, 1, 2, 3, 300), [257, 128, 2], **half)
    yield _ragged("all_zero", with_options(), [0, 0], **half)
    yield _ragged(
        "stats", with_options(return_stats=lambda _: True), [2, 17], forward_only=True, **half
    )
    everything = with_options(
        mask=lambda m: m.chance(2, 1, 3, 1, 21),
        bias=holed_bias,
        softcap=lambda _: 5.0,
        dropout_p=lambda _: 0.3,
    )
    yield _ragged(
        "everything", everything, [17, 2], dtypes=(HALF, BRAIN, SINGLE), lse_gradient=True
    )
    yield Case(
        "lengths_on_host",
        lambda m: with_lengths(with_options()(m), m.ints([2, 17])) | {"lengths": [2, 17]},
        (HALF,),
    )
    yield Case(
        "lengths_strided",
        lambda m: with_lengths(with_options()(m), m.ints([[2, 9], [17, 1]], torch.int64)[:, 0]),
        (HALF,),
    )
    yield _ragged(
        "large_graphs",
        lambda m: projected(m, 3, 2, 150, 64),
        [150, 64, 97],
        dtypes=(BRAIN,),
        large=True,
    )


def _learned_bias(kept: Sequence[bool], make: Maker) -> dict[str, Any]:
    shape = [size if keep else 1 for size, keep in zip((2, 2, 3, 4, 21), kept, strict=True)]
    return with_options()(make) | {"bias": make.randn(*shape)}


def _bias_cases() -> Iterator[Case]:
    """Every broadcast shape, named by the axes that the bias has."""
    for kept in itertools.product((False, True), repeat=5):
        axes = "".join(itertools.compress("bhikj", kept)) or "scalar"
        # Only the LSE depends on a bias that is the same for all pivots.
        build = functools.partial(_learned_bias, kept)
        yield Case(f"bias_{axes}", build, (HALF,), lse_gradient=not kept[4])


def _small_graph(nodes: int, head_size: int, dtype: torch.dtype, *options: str) -> Case:
    def build(make: Maker) -> dict[str, Any]:
        call = projected(make, 2, 2, nodes, head_size)
        lengths = make.ints([nodes * 2 // 3, nodes])
        if "mask" in options:
            call["mask"] = padding_mask(lengths, nodes)
        if "dropout" in options:
            call["dropout_p"] = 0.15
        return with_lengths(call, lengths) if "lengths" in options else call

    name = "_".join((f"graph_{nodes}_head_{head_size}", *options))
    return Case(name, build, (dtype,), large=nodes > 17)


def _small_graph_cases() -> Iterator[Case]:
    yield _small_graph(1, 32, HALF, "mask")
    yield _small_graph(8, 128, BRAIN, "mask", "dropout")
    yield _small_graph(16, 32, BRAIN)
    yield _small_graph(17, 64, HALF, "mask", "dropout")
    yield _small_graph(24, 64, BRAIN, "mask")
    yield _small_graph(31, 128, HALF, "lengths")
    yield _small_graph(32, 64, BRAIN, "dropout")
    yield _small_graph(33, 32, HALF, "lengths", "dropout")
    yield _small_graph(40, 64, BRAIN, "lengths", "mask")
    yield _small_graph(49, 128, BRAIN, "mask", "dropout")
    yield _small_graph(63, 32, BRAIN, "mask")
    yield _small_graph(64, 64, HALF, "lengths")
    yield _small_graph(64, 128, BRAIN)
    yield _small_graph(65, 64, BRAIN, "lengths", "dropout")


def cases() -> Iterator[Case]:
    yield from _lengths_cases()
    yield from _bias_cases()
    yield from _small_graph_cases()
