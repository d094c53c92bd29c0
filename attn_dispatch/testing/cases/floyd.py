"""Conformance cases for floyd."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from attn_dispatch._contract.case import Case, Maker
from attn_dispatch.testing.cases._common import BRAIN, HALF, SINGLE, assert_near, shared_cases

NAMES = ("q", "k_ij", "v_ij", "k_jk", "v_jk")


def operands(
    make: Maker, b: int, h: int, i: int, k: int, j: int, head_size: int = 64, std: float = 1.0
) -> dict[str, Any]:
    return {
        "q": make.randn(b, h, i, k, head_size, std=std),
        "k_ij": make.randn(b, h, i, j, head_size, std=std),
        "v_ij": make.randn(b, h, i, j, head_size),
        "k_jk": make.randn(b, h, j, k, head_size, std=std),
        "v_jk": make.randn(b, h, j, k, head_size),
    }


def projected(
    make: Maker, b: int, h: int, n: int, head_size: int, std: float = 1.0
) -> dict[str, Any]:
    """As a model makes them: slices of one projection."""
    parts = make.randn(b, n, n, 5, h, head_size, std=std).permute(3, 0, 4, 1, 2, 5)
    return dict(zip(NAMES, parts, strict=True))


def _past(lengths: torch.Tensor, *sizes: int) -> torch.Tensor:
    """`[B,1,*sizes]`: where an index is at or past its graph's length."""
    places = torch.meshgrid([torch.arange(n, device=lengths.device) for n in sizes], indexing="ij")
    return torch.stack(places).amax(0) >= lengths.view(-1, 1, *[1] * len(sizes))


def padding_mask(lengths: torch.Tensor, nodes: int) -> torch.Tensor:
    """FloydNet's: the pairs (i, j) of real nodes."""
    return ~_past(lengths, nodes, nodes)[:, :, :, None]


def with_lengths(call: dict[str, Any], lengths: torch.Tensor) -> dict[str, Any]:
    """With NaN in the padding, also in the entries of a bias that only padding uses."""
    for name in NAMES:
        call[name].masked_fill_(_past(lengths, *call[name].shape[2:4])[..., None], math.nan)
    if call.get("bias") is not None:
        bias = call["bias"][(None,) * (5 - call["bias"].ndim)]
        longest = lengths if len(bias) > 1 else lengths.max()
        bias.masked_fill_(_past(longest, *bias.shape[2:]), math.nan)
    return call | {"lengths": lengths}


def padded_pairs(call: Mapping[str, Any]) -> torch.Tensor:
    return call["q"].detach().isnan().any(-1)


def _small(make: Maker, head_size: int = 64, std: float = 1.0) -> dict[str, Any]:
    return operands(make, 1, 2, 5, 7, 19, head_size, std)


def _with(**options: Callable[[Maker], Any]) -> Callable[[Maker], dict[str, Any]]:
    """B=2, H=2, I=3, K=4, J=21."""
    return lambda m: operands(m, 2, 2, 3, 4, 21) | {n: make(m) for n, make in options.items()}


def _padded_batch(make: Maker) -> dict[str, Any]:
    """As a model calls it, on graphs of different sizes."""
    lengths = make.ints([4, 7] if make.second else [9, 5])
    return projected(make, 2, 2, 9, 64) | {"mask": padding_mask(lengths, 9)}


def _holed_bias(make: Maker) -> torch.Tensor:
    bias = make.randn(2, 1, 3, 4, 21).masked_fill(make.chance(2, 1, 3, 4, 21, p=0.3), -math.inf)
    bias[0, 0, 1, 2] = -math.inf
    return bias


def _mean_of_pivots(value: float, name: str, **options: Callable[[Maker], Any]) -> Case:
    """With q = 0 and v_ij = j, the output is the weighted mean of 0, 1, 2 and 3."""

    def build(make: Maker) -> dict[str, Any]:
        call = operands(make, 1, 1, 4, 4, 4)
        call["q"].zero_()
        call["v_jk"].zero_()
        call["v_ij"].copy_(make.ints([[0], [1], [2], [3]]))
        return call | {option: made(make) for option, made in options.items()}

    return Case(name, build, (HALF, SINGLE), expect=lambda _, got: assert_near(got["out"], value))


def _opposite_values(make: Maker) -> dict[str, Any]:
    call = _small(make)
    call["v_ij"].fill_(1)
    call["v_jk"].fill_(-1)
    return call | {"dropout_p": 0.15}


def _cancelling_terms(make: Maker) -> dict[str, Any]:
    """Two large terms that cancel, so that rounding only one of them to 16 bits shows."""
    call = operands(make, 1, 1, 1, 1, 4, std=16.0)
    call["k_ij"] = -call["k_jk"].transpose(2, 3)
    return call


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
    yield _ragged("all_zero", _with(), [0, 0], **half)
    yield _ragged("stats", _with(return_stats=lambda _: True), [2, 17], forward_only=True, **half)
    everything = _with(
        mask=lambda m: m.chance(2, 1, 3, 1, 21),
        bias=_holed_bias,
        softcap=lambda _: 5.0,
        dropout_p=lambda _: 0.3,
    )
    yield _ragged(
        "everything", everything, [17, 2], dtypes=(HALF, BRAIN, SINGLE), lse_gradient=True
    )
    yield Case(
        "lengths_on_host",
        lambda m: with_lengths(_with()(m), m.ints([2, 17])) | {"lengths": [2, 17]},
        (HALF,),
    )
    yield Case(
        "lengths_strided",
        lambda m: with_lengths(_with()(m), m.ints([[2, 9], [17, 1]], torch.int64)[:, 0]),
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
    return _with()(make) | {"bias": make.randn(*shape)}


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
    yield from shared_cases(_small, 128)
    yield from _lengths_cases()
    yield from _bias_cases()
    yield from _small_graph_cases()
    yield Case("one_of_each", lambda m: operands(m, 1, 1, 1, 1, 1), (HALF, SINGLE))
    yield Case("many_pivots", lambda m: operands(m, 1, 1, 2, 3, 300), (HALF, BRAIN))
    yield Case("many_rows", lambda m: operands(m, 1, 1, 131, 2, 5), (HALF, BRAIN))
    yield Case("many_columns", lambda m: operands(m, 1, 1, 2, 131, 5), (HALF, BRAIN))
    yield Case("padded_batch", _padded_batch, quick=True, replay=True)
    yield Case("mask_full", _with(mask=lambda m: m.chance(2, 2, 3, 4, 21, p=0.1)), quick=True)
    yield Case("mask_pivots", _with(mask=lambda m: m.chance(21)), (HALF, BRAIN))
    yield Case("mask_columns", _with(mask=lambda m: m.chance(2, 1, 4, 1)), (HALF,))
    yield Case("bias", _with(bias=lambda m: m.randn(2, 1, 4, 21).float()), quick=True)
    yield Case("bias_frozen", _with(bias=_holed_bias), frozen=["bias"])
    yield Case("softcap", _with(softcap=lambda _: 2.0), quick=True)
    yield Case("dropout", _with(dropout_p=lambda _: 0.15), quick=True)
    yield Case(
        "stats",
        _with(return_stats=lambda _: True, mask=lambda m: m.chance(2, 1, 3, 1, 21, p=0.08)),
        forward_only=True,
        quick=True,
    )
    yield Case(
        "everything",
        _with(
            mask=lambda m: m.chance(2, 1, 3, 1, 21),
            bias=_holed_bias,
            softcap=lambda _: 5.0,
            dropout_p=lambda _: 0.3,
        ),
        (BRAIN, SINGLE),
        frozen=["bias"],
        lse_gradient=True,
    )
    yield Case(
        "scores_past_fp16",
        lambda make: _small(make, std=300.0),
        (BRAIN, SINGLE),
        forward_only=True,
    )
    yield Case("cancelling_terms", _cancelling_terms, (HALF,), forward_only=True)
    yield _mean_of_pivots(1.5, "known_mean")
    yield _mean_of_pivots(1.0, "known_masked_mean", mask=lambda m: m.ints([1, 1, 1, 0]).bool())
    yield _mean_of_pivots(2.125, "known_biased_mean", bias=lambda m: m.ints([1, 1, 2, 4]).log())
    yield Case(
        "one_dropout_pattern",
        _opposite_values,
        (SINGLE,),
        forward_only=True,
        cancelling=1.0,
        expect=lambda _, got: assert_near(got["out"], 0.0, scale=1.0),
    )
    yield Case("large_grid", lambda m: operands(m, 512, 4, 33, 33, 33, 16), (HALF,), large=True)
    yield Case(
        "npu_shape",
        lambda m: operands(m, 1, 1, 16, 256, 256) | {"mask": m.chance(1, 1, 16, 1, 256, p=0.8)},
        (BRAIN,),
    )
