"""Conformance cases for block_sparse."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from attn_dispatch._contract.case import Case, Maker, pad_with_nan
from attn_dispatch.testing.cases._common import (
    BRAIN,
    HALF,
    assert_near,
    eight_bit_case,
    shared_cases,
)


def with_valid_sizes(call: dict[str, Any], sizes: torch.Tensor) -> dict[str, Any]:
    block_size = call.get("block_size", 64)
    keys = torch.arange(call["k"].shape[2], device=sizes.device)
    padding = keys % block_size >= sizes.view(-1, sizes.shape[-1])[:, keys // block_size]
    return pad_with_nan(call, padding) | {"kv_block_sizes": sizes}


def _small(make: Maker, head_size: int = 64, std: float = 1.0) -> dict[str, Any]:
    mask = make.chance(1, 2, 3, 3, p=0.4) | torch.eye(3, dtype=torch.bool, device=make.device)
    return make.qkv(1, 2, 192, head_size, std=std) | {"block_mask": mask}


def _uneven_rows(make: Maker) -> dict[str, Any]:
    counts = make.ints([[5, 1, 0, 3, 2], [1, 0, 3, 2, 0]])
    order = torch.stack([make.permutation(5) for _ in range(5)])
    mask = torch.stack([order, make.permutation(5).expand(5, 5)]) < counts[..., None]
    return make.qkv(1, 2, 320, 64) | {"block_mask": mask}


def _unchosen_keys_get_nothing(call: Mapping[str, Any], got: Mapping[str, torch.Tensor]) -> None:
    unchosen = ~call["block_mask"].any(1).repeat_interleave(64, 1)
    for name in {"grad_k", "grad_v"}.intersection(got):
        assert_near(got[name][0][unchosen], 0.0)


def _variable_sizes(make: Maker, head_size: int = 64) -> dict[str, Any]:
    call = make.qkv(2, 2, 128, head_size, kv_length=320) | {"block_mask": make.chance(2, 2, 2, 5)}
    sizes = [[64, 4, 0, 33, 63], [1, 64, 17, 48, 16]]
    return with_valid_sizes(call, make.ints(sizes[::-1] if make.second else sizes))


def _short_blocks(make: Maker, block_size: int) -> dict[str, Any]:
    call = make.qkv(1, 2, block_size + 9, 64, kv_heads=1, kv_length=2 * block_size + 7)
    mask = make.ints([[[1, 0, 1], [0, 1, 1]], [[0, 1, 0], [1, 1, 1]]]).bool()
    call |= {"block_mask": mask, "block_size": block_size}
    return with_valid_sizes(call, make.ints([block_size - 3, 5, block_size], torch.int64))


def _expanded_mask(make: Maker) -> dict[str, Any]:
    mask = make.ints([[1, 0], [1, 1]]).bool().expand(2, 2, 2, 2)
    call = make.qkv(2, 2, 128, 64) | {"block_mask": mask}
    return with_valid_sizes(call, make.ints([[64, 9], [30, 64]]))


def _blocks(make: Maker, shape: tuple[int, ...], mask: tuple[int, ...], p: float, **kv: int) -> Any:
    return make.qkv(*shape, **kv) | {"block_mask": make.chance(*mask, p=p)}


def cases() -> Iterator[Case]:
    yield from shared_cases(_small, 256)
    yield Case("uneven_rows", _uneven_rows, quick=True, expect=_unchosen_keys_get_nothing)
    yield Case("variable_sizes", _variable_sizes, quick=True, replay=True)
    yield Case("variable_sizes_128", lambda m: _variable_sizes(m, 128), (BRAIN,), lse_gradient=True)
    yield eight_bit_case(lambda m: _variable_sizes(m, 128))
    yield Case("nothing_chosen", lambda m: _blocks(m, (1, 1, 128, 64), (1, 2, 2), 0), (HALF,))
    yield Case(
        "grouped_shared_mask",
        lambda m: _blocks(m, (2, 4, 100, 64), (1, 1, 2, 3), 0.7, kv_heads=2, kv_length=150),
    )
    yield Case("short_blocks_64", lambda m: _short_blocks(m, 64), (HALF, BRAIN))
    yield Case("short_blocks_128", lambda m: _short_blocks(m, 128), (HALF, BRAIN), quick=True)
    yield Case("short_blocks_256", lambda m: _short_blocks(m, 256), (HALF, BRAIN))
    yield Case(
        "block_size_alone",
        lambda m: _blocks(m, (1, 2, 256, 64), (2, 2, 2), 0.7) | {"block_size": 128},
        (HALF,),
    )
    yield Case("short_blocks_24", lambda m: _short_blocks(m, 24), (HALF,))
    yield Case(
        "huge_block",
        lambda m: with_valid_sizes(
            _blocks(m, (1, 2, 70, 64), (2, 1, 1), 1) | {"block_size": 2**31 - 1}, m.ints([41])
        ),
        (HALF,),
    )
    yield Case("expanded_mask", _expanded_mask, (HALF,))
    yield Case(
        "real_magnitudes",
        lambda m: _blocks(m, (1, 1, 256, 128), (1, 4, 4), 1, std=16),
        (BRAIN,),
        grad_out=torch.ones_like,
        expect=lambda _, got: assert_near(got["grad_v"].sum(2), 256) if "grad_v" in got else None,
    )
    yield Case(
        "many_blocks",
        lambda m: _blocks(m, (1, 2, 64 * 37, 128), (2, 37, 141), 0.2, kv_length=64 * 141),
        (BRAIN,),
        large=True,
    )
    yield Case(
        "large_grid",
        lambda m: _blocks(m, (33000, 2, 2, 64), (33000, 1, 1, 1), 0.9),
        (HALF,),
        large=True,
    )
