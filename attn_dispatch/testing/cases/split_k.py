"""Conformance cases for split_k."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from attn_dispatch._contract.case import Case, Maker, pad_with_nan
from attn_dispatch.testing.cases._common import BRAIN, HALF, SINGLE, shared_cases


def cache(
    make: Maker,
    capacity: int,
    lens: Sequence[int],
    starts: Sequence[int] | None = None,
    *,
    heads: int = 4,
    kv_heads: int = 2,
    queries: int = 1,
    head_size: int = 64,
    std: float = 1.0,
    value_size: int | None = None,
    window: int | None = None,
) -> dict[str, Any]:
    call = make.qkv(
        len(lens), heads, queries, head_size, kv_heads=kv_heads, kv_length=capacity, std=std
    )
    if value_size is not None:
        call["v"] = make.randn(*call["k"].shape[:3], value_size)
    keys = torch.arange(capacity, device=make.device)
    call["kv_lens"] = make.ints(lens)
    padding = keys >= call["kv_lens"][:, None]
    if starts is not None:
        call["kv_starts"] = make.ints(starts, torch.int64)
        padding |= keys < call["kv_starts"][:, None]
    if window is not None:
        call["window"] = window
        padding |= keys <= call["kv_lens"].long()[:, None] - queries - window
    return pad_with_nan(call, padding)


def biased(make: Maker, call: dict[str, Any], *shape: int, holes: float = 0.0) -> dict[str, Any]:
    """With a bias that has NaN where only padding uses it, and `-inf` in a share of `holes`."""
    bias = make.randn(*shape).masked_fill_(make.chance(*shape, p=holes), -math.inf)
    padding = call["k"][:, :1, None, :, 0].isnan()
    whole = bias[(None,) * (4 - bias.ndim)]
    whole.masked_fill_(padding.all([n for n in (0, 3) if whole.shape[n] == 1], True), math.nan)
    return call | {"bias": bias}


def quantized(call: dict[str, Any], k_scale: Any = None, v_scale: Any = None) -> dict[str, Any]:
    """About the same cache in fp8, with NaN bytes in its padding."""
    call = call | {"k_scale": k_scale, "v_scale": v_scale}
    for name in "kv":
        scale = call[f"{name}_scale"]
        divisor = scale.view(-1, 1, 1) if isinstance(scale, torch.Tensor) else scale or 1
        call[name] = (call[name].float() / divisor).clamp(-448, 448).to(torch.float8_e4m3fn)
    return call


def paged(make: Maker, call: dict[str, Any], page_size: int) -> dict[str, Any]:
    """The same cache in shuffled pages, with rubbish in the unused entries of the table."""
    batch, _, capacity, _ = call["k"].shape
    table = make.permutation(batch * capacity // page_size)
    for name in "kv":
        pages = call[name].unflatten(2, (-1, page_size)).transpose(1, 2).flatten(0, 1)
        call[name] = torch.full_like(pages, math.nan).index_copy_(0, table, pages)
    first = torch.arange(0, capacity, page_size, device=make.device)
    rubbish = torch.where(first // page_size % 2 == 0, -1, 2**30)
    used = first < call["kv_lens"][:, None]
    if "window" in call:
        before = call["kv_lens"].long()[:, None] - call["q"].shape[2] - call["window"]
        used &= first + page_size - 1 > before
    table = torch.where(used, table.view(batch, -1), rubbish)
    return call | {"page_table": table.int()}


def _small(make: Maker, head_size: int = 64, std: float = 1.0) -> dict[str, Any]:
    return make.qkv(2, 4, 1, head_size, kv_heads=2, kv_length=150, std=std)


def _expanded(make: Maker) -> dict[str, Any]:
    call = cache(make, 100, [100, 37], heads=5, kv_heads=1)
    return call | {name: call[name].expand(-1, 5, -1, -1) for name in "kv"}


def _on_host(make: Maker) -> dict[str, Any]:
    return cache(make, 90, [90, 7], [3, 0]) | {
        "kv_lens": [90, 7],
        "kv_starts": torch.tensor([3, 0]),
    }


# A kernel that declares few options is still held to each of them, and to the default `causal`.
_ALONE: dict[str, Callable[[Maker], dict[str, Any]]] = {
    "causal_alone": lambda m: {},
    "not_causal_alone": lambda m: {"causal": False},
    "starts_alone": lambda m: {"kv_starts": m.ints([70, 0])},
    "splits_alone": lambda m: {"num_splits": 2},
    "pages_alone": lambda m: {"page_table": m.ints([[1, 0], [1, 1]])},
    "window_alone": lambda m: {"window": 37},
    "softcap_alone": lambda m: {"softcap": 1.5},
    "bias_alone": lambda m: {"bias": m.randn(2, 4, 3, 128)},
    "sinks_alone": lambda m: {"sinks": m.randn(4, std=4.0)},
    "fp8_alone": lambda m: {n: m.randn(2, 2, 128, 64).to(torch.float8_e4m3fn) for n in "kv"},
    "value_size_alone": lambda m: {"v": m.randn(2, 2, 128, 32)},
}


def _one_option(name: str, make: Maker) -> dict[str, Any]:
    return make.qkv(2, 4, 3, 64, kv_heads=2, kv_length=128) | _ALONE[name](make)


def _split(count: int) -> Case:
    return Case(
        f"splits_{count}", lambda m: cache(m, 300, [300, 70]) | {"num_splits": count}, (HALF,)
    )


def cases() -> Iterator[Case]:
    yield from shared_cases(_small, 256)
    yield Case("nan_past_lengths", lambda m: cache(m, 256, [1, 65, 200, 0]), quick=True)
    yield Case("left_padding", lambda m: cache(m, 200, [200, 131, 9], [70, 0, 9]), quick=True)
    yield Case("causal", lambda m: cache(m, 140, [140, 66, 3], [0, 63, 0], queries=5), quick=True)
    yield Case(
        "not_causal", lambda m: cache(m, 140, [140, 3], queries=5) | {"causal": False}, quick=True
    )
    yield Case(
        "group_7", lambda m: cache(m, 99, [99, 20], heads=7, kv_heads=1, queries=16), (BRAIN, HALF)
    )
    yield Case("many_queries", lambda m: cache(m, 80, [80], queries=70, heads=2), (HALF,))
    yield Case("expanded_heads", _expanded, (HALF, BRAIN))
    yield Case("lengths_on_host", _on_host, (HALF,))
    yield from (
        Case(
            name, functools.partial(_one_option, name), (HALF, SINGLE), quick=name == "causal_alone"
        )
        for name in _ALONE
    )
    yield from map(_split, (1, 3, 1000, 2**31 - 1))
    yield Case(
        "paged", lambda m: paged(m, cache(m, 160, [160, 17, 0]), 16), quick=True, replay=True
    )
    yield Case(
        "paged_causal",
        lambda m: paged(m, cache(m, 256, [256, 130], [129, 5], queries=3), 128),
        (HALF, BRAIN),
        lse_gradient=True,
    )
    yield Case("pages_of_5", lambda m: paged(m, cache(m, 75, [75, 33]), 5), (HALF,))
    yield Case(
        "growing_lengths",
        lambda m: cache(m, 4096, [900, 4096] if m.second else [3, 9]),
        (HALF, BRAIN),
        forward_only=True,
        replay=True,
    )
    yield Case(
        "ragged_batch",
        lambda m: cache(m, 3000, [n * n % 3001 for n in range(150)], heads=8, head_size=128),
        (BRAIN,),
        forward_only=True,
        large=True,
    )
    yield Case("large_grid", lambda m: cache(m, 3, [3, 1] * 33000, heads=2), (HALF,), large=True)
