"""Conformance cases for split_k's windows, changes to the scores, fp8 caches and value sizes."""

import math
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from attn_dispatch._contract.case import Case, Maker
from attn_dispatch.testing.cases._common import (
    BRAIN,
    HALF,
    SINGLE,
    assert_near,
    channels_outside,
    heads_inside,
    offset_by_one,
    relaid,
)
from attn_dispatch.testing.cases.split_k import biased, cache, paged, quantized

Call = dict[str, Any]
_NARROW = (HALF, BRAIN)


def _ragged(make: Maker, **options: Any) -> Call:
    return cache(make, 160, [160, 67, 0], [0, 3, 0], **options)


def _per_head(make: Maker, *scales: float) -> Tensor:
    return make.ints(scales, torch.float32)


def _windows() -> Iterator[Case]:
    yield Case("window", lambda m: _ragged(m, queries=5, window=66), quick=True)
    yield Case("window_of_1", lambda m: _ragged(m, queries=3, window=1), (HALF,))
    yield Case("window_one_query", lambda m: _ragged(m, window=64), _NARROW)
    yield Case("window_huge", lambda m: _ragged(m, queries=2, window=2**62), (HALF,))
    yield Case("window_prefill", lambda m: cache(m, 150, [140], queries=140, window=9), (HALF,))
    yield Case("window_paged", lambda m: paged(m, _ragged(m, queries=2, window=32), 16), _NARROW)
    yield Case(
        "window_splits",
        lambda m: cache(m, 600, [600, 290], queries=4, window=257) | {"num_splits": 7},
        (HALF,),
    )


def _alibi(make: Maker) -> Call:
    slopes = 2 ** -torch.arange(1.0, 5, device=make.device)
    return _ragged(make) | {"bias": slopes[:, None, None] * torch.arange(160, device=make.device)}


def _hidden_rows(make: Maker) -> Call:
    """Whole queries, and whole splits of the others, see only `-inf`."""
    call = biased(make, cache(make, 300, [300, 200], queries=3), 2, 1, 3, 300, holes=0.3)
    call["bias"][0, :, 1] = call["bias"][..., :130] = -math.inf
    return call | {"num_splits": 3}


def _least_bias(make: Maker) -> Call:
    """Models mask with the least finite number, which overflows when it is scaled."""
    bias = torch.zeros(2, 1, 1, 200, dtype=make.dtype, device=make.device)
    bias[1, ..., :140] = torch.finfo(make.dtype).min
    return cache(make, 200, [200, 170], queries=2) | {"bias": bias, "num_splits": 3}


def _sink_like_a_key(make: Maker) -> Call:
    """Three keys of value 1 and a sink, all with the logit 0."""
    call = make.qkv(1, 2, 1, 64, kv_length=3)
    call["q"].zero_()
    call["v"].fill_(1)
    return call | {"sinks": call["q"].new_zeros(2), "num_splits": 3}


def _three_quarters(_: Mapping[str, Any], results: Mapping[str, Tensor]) -> None:
    assert_near(results["out"], 0.75)
    if "lse" in results:
        assert_near(results["lse"], math.log(4))


def _scores() -> Iterator[Case]:
    yield Case("softcap", lambda m: _ragged(m, queries=2, std=4.0) | {"softcap": 5.0}, quick=True)
    yield Case("softcap_wide", lambda m: _ragged(m) | {"softcap": 1000.0}, (HALF, SINGLE))
    yield Case("bias", lambda m: biased(m, _ragged(m, queries=3), 3, 4, 3, 160), quick=True)
    yield Case("bias_alibi", _alibi, _NARROW, frozen=["bias"])
    yield Case("bias_keys", lambda m: biased(m, _ragged(m, queries=2), 160), (HALF,))
    yield Case(
        "bias_queries",
        lambda m: biased(m, _ragged(m, queries=2), 4, 2, 1),
        (HALF,),
        lse_gradient=True,
    )
    yield Case("bias_hides_rows", _hidden_rows, (HALF, SINGLE))
    yield Case("bias_least_finite", _least_bias, (HALF, BRAIN, SINGLE), frozen=["bias"])
    yield Case("bias_paged", lambda m: paged(m, biased(m, _ragged(m), 3, 1, 1, 160), 16), (HALF,))
    yield Case(
        "sinks",
        lambda m: _ragged(m, queries=2) | {"sinks": m.randn(4, std=3.0), "num_splits": 3},
        quick=True,
        lse_gradient=True,
    )
    yield Case(
        "sinks_extreme",
        lambda m: _ragged(m) | {"sinks": _per_head(m, -math.inf, 200, -200, 0)},
        _NARROW,
    )
    yield Case("sinks_strided", lambda m: _ragged(m) | {"sinks": m.randn(4, 3)[:, 1]}, (HALF,))
    yield Case("known_sink", _sink_like_a_key, (HALF, SINGLE), expect=_three_quarters)


def _fp8(make: Maker, **options: Any) -> Call:
    k_scale = _per_head(make, 0.03, 0.5) if make.second else _per_head(make, 0.011, 0.7)
    return quantized(_ragged(make, **options), k_scale, _per_head(make, 0.02)[0])


def _large_scales(make: Maker) -> Call:
    """The keys and single values are past fp16's range, though scores and outputs are not."""
    call = quantized(cache(make, 600, [600, 500]), 1 / 64, 1 / 64)
    return call | {"k_scale": _per_head(make, 4096, 1e3), "v_scale": 512.0, "scale": 2e-7}


def _every_byte(make: Maker) -> Call:
    """Each query has one key, and gives back its value: all 254 numbers, the tiniest included."""
    stored = torch.arange(256, device=make.device).to(torch.uint8).view(1, 4, 1, 64)
    stored = stored.masked_fill(stored % 128 == 127, 0).view(torch.float8_e4m3fn)
    return {"q": make.randn(1, 4, 1, 64, std=0.01), "k": stored, "v": stored}


def _gives_its_value(call: Mapping[str, Any], results: Mapping[str, Tensor]) -> None:
    if not torch.allclose(results["out"].float(), call["v"].float(), rtol=1e-5, atol=0):
        raise AssertionError("an fp8 value was converted wrongly")


def _one_stored_head(make: Maker) -> Call:
    call = quantized(_ragged(make, kv_heads=1))
    scales = {"k_scale": _per_head(make, 0.5, 2), "v_scale": _per_head(make, 3, -1)}
    return call | scales | {name: call[name].expand(-1, 2, -1, -1) for name in "kv"}


def _caches() -> Iterator[Case]:
    yield Case("fp8", lambda m: _fp8(m, queries=2), quick=True, replay=True)
    yield Case("fp8_numbers", lambda m: quantized(_ragged(m), 0.013, 3), _NARROW, replay=True)
    yield Case("fp8_paged", lambda m: quantized(paged(m, _ragged(m), 16), v_scale=0.1), _NARROW)
    yield Case("fp8_large_scales", _large_scales, _NARROW, forward_only=True)
    yield Case("fp8_every_byte", _every_byte, _NARROW, forward_only=True, expect=_gives_its_value)
    yield Case("fp8_expanded_heads", _one_stored_head, (HALF,))
    yield Case("fp8_narrow_scales", lambda m: quantized(_ragged(m), m.randn(2, 2)[:, 0]), (HALF,))
    yield Case("fp8_heads_inside", lambda m: relaid(_fp8(m, head_size=128), heads_inside), _NARROW)
    yield Case("fp8_misaligned", lambda m: relaid(_fp8(m), offset_by_one), (HALF,))
    yield Case("fp8_channels_outside", lambda m: relaid(_fp8(m), channels_outside), (HALF,))
    yield Case("fp8_head_size_20", lambda m: _fp8(m, head_size=20), (HALF,))
    # From 64 rows to a KV head, Hopper multiplies fp8 tiles from shared memory.
    for narrow, (keys, values) in {"values": (64, 32), "keys": (32, 64)}.items():
        build = partial(_fp8, queries=24, head_size=keys, value_size=values)
        yield Case(f"fp8_narrow_{narrow}_many_rows", build, (HALF,))
    yield Case("values_128_of_192", lambda m: _ragged(m, head_size=192, value_size=128), quick=True)
    yield Case(
        "values_wider",
        lambda m: relaid(_ragged(m, queries=3, head_size=32, value_size=72), heads_inside),
        (HALF,),
    )


def _everything(make: Maker, fp8: bool) -> Call:
    lens = [31, 256, 200] if make.second else [256, 130, 2]
    call = cache(make, 256, lens, [0, 30, 0], queries=3, value_size=32, window=100)
    call = paged(make, biased(make, call, 3, 4, 3, 256, holes=0.2), 16)
    call |= {"softcap": 3.0, "sinks": make.randn(4).float()}
    return quantized(call, make.randn(2).float().exp(), 0.25) if fp8 else call


def cases() -> Iterator[Case]:
    yield from _windows()
    yield from _scores()
    yield from _caches()
    yield Case("everything", lambda m: _everything(m, False), lse_gradient=True, replay=True)
    yield Case("everything_fp8", lambda m: _everything(m, True), _NARROW, quick=True, replay=True)
