"""Conformance cases for floyd."""

import math
from collections.abc import Callable, Iterator, Mapping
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


def with_options(**options: Callable[[Maker], Any]) -> Callable[[Maker], dict[str, Any]]:
    """B=2, H=2, I=3, K=4, J=21."""
    return lambda m: operands(m, 2, 2, 3, 4, 21) | {n: make(m) for n, make in options.items()}


def _padded_batch(make: Maker) -> dict[str, Any]:
    """As a model calls it, on graphs of different sizes."""
    lengths = make.ints([4, 7] if make.second else [9, 5])
    return projected(make, 2, 2, 9, 64) | {"mask": padding_mask(lengths, 9)}


def holed_bias(make: Maker) -> torch.Tensor:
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


def cases() -> Iterator[Case]:
    yield from shared_cases(_small, 128)
    yield Case("one_of_each", lambda m: operands(m, 1, 1, 1, 1, 1), (HALF, SINGLE))
    yield Case("many_pivots", lambda m: operands(m, 1, 1, 2, 3, 300), (HALF, BRAIN))
    yield Case("many_rows", lambda m: operands(m, 1, 1, 131, 2, 5), (HALF, BRAIN))
    yield Case("many_columns", lambda m: operands(m, 1, 1, 2, 131, 5), (HALF, BRAIN))
    yield Case("padded_batch", _padded_batch, quick=True, replay=True)
    yield Case(
        "mask_full", with_options(mask=lambda m: m.chance(2, 2, 3, 4, 21, p=0.1)), quick=True
    )
    yield Case("mask_pivots", with_options(mask=lambda m: m.chance(21)), (HALF, BRAIN))
    yield Case("mask_columns", with_options(mask=lambda m: m.chance(2, 1, 4, 1)), (HALF,))
    yield Case("bias", with_options(bias=lambda m: m.randn(2, 1, 4, 21).float()), quick=True)
    yield Case("bias_frozen", with_options(bias=holed_bias), frozen=["bias"])
    yield Case("softcap", with_options(softcap=lambda _: 2.0), quick=True)
    yield Case("dropout", with_options(dropout_p=lambda _: 0.15), quick=True)
    yield Case(
        "stats",
        with_options(return_stats=lambda _: True, mask=lambda m: m.chance(2, 1, 3, 1, 21, p=0.08)),
        forward_only=True,
        quick=True,
    )
    yield Case(
        "everything",
        with_options(
            mask=lambda m: m.chance(2, 1, 3, 1, 21),
            bias=holed_bias,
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
