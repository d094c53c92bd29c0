"""Conformance cases for sliding_chunk_2d."""

import math
from collections.abc import Collection, Iterator
from typing import Any

from attn_dispatch._contract.case import Case, Maker
from attn_dispatch.testing.cases._common import BRAIN, HALF, SINGLE, shared_cases

BIASES = ("rel_bias", "global_bias")


def image(
    make: Maker,
    grid: tuple[int, int],
    window: int,
    mode: str = "chunk",
    *,
    batch: int = 1,
    heads: int = 1,
    num_global: int = 0,
    biases: Collection[str] = (),
    head_size: int = 64,
    **qkv: Any,
) -> dict[str, Any]:
    call = make.qkv(batch, heads, num_global + math.prod(grid), head_size, **qkv)
    if "rel_bias" in biases:
        call["rel_bias"] = make.randn(heads, 4 * window - 1, 4 * window - 1)
    if "global_bias" in biases:
        call["global_bias"] = make.randn(heads, num_global).float()
    return call | {"grid": grid, "window": window, "mode": mode, "num_global": num_global}


def _small(make: Maker, **options: Any) -> dict[str, Any]:
    return image(make, (4, 14), 4, heads=2, **options)


def _biased(make: Maker, grid: tuple[int, int] = (7, 10), mode: str = "chunk") -> dict[str, Any]:
    return image(make, grid, 3, mode, batch=2, heads=2, kv_heads=1, num_global=2, biases=BIASES)


def _forbidding_bias(make: Maker) -> dict[str, Any]:
    call = image(make, (5, 6), 3, biases=["rel_bias"])
    call["rel_bias"][:, :6] = -math.inf  # Tokens of the first row are left with no key.
    call["rel_bias"] = call["rel_bias"].mT.contiguous().mT
    return call


def _shifted(make: Maker) -> dict[str, Any]:
    # A column of a table: neither contiguous nor aligned.
    neighbor = make.ints([[0, 0 if make.second else 1], [0, -1]])[:, 1]
    return image(make, (5, 7), 3, heads=2, kv_heads=1, num_global=2, biases=BIASES) | {
        "neighbor": neighbor
    }


def _neighbors() -> Iterator[Case]:
    def case(name: str, offset: tuple[int, int], *shape: Any, **options: Any) -> Case:
        return Case(name, lambda m: image(m, *shape, **options) | {"neighbor": offset}, (HALF,))

    yield Case("neighbor", _shifted, quick=True, replay=True)
    yield case("neighbor_ragged", (0, 1), (10, 13), 9)
    yield case("neighbor_cyclic", (-1, 1), (6, 6), 2, "cyclic", biases=BIASES[:1])
    yield case("neighbor_itself", (0, 0), (4, 7), 4, num_global=1, biases=BIASES)
    yield case("neighbor_off_grid", (-1, 0), (3, 9), 4)


def cases() -> Iterator[Case]:
    yield from shared_cases(_small, 256)
    yield Case("ragged", lambda m: image(m, (13, 17), 4), (HALF, BRAIN))
    yield Case("exact", lambda m: image(m, (11, 14), 4, "exact"), quick=True)
    yield Case("cyclic", lambda m: image(m, (9, 12), 3, "cyclic"), quick=True)
    yield Case("globals", lambda m: image(m, (9, 14), 4, num_global=3), quick=True)
    yield Case("many_globals", lambda m: image(m, (4, 9), 2, num_global=70), (HALF,))
    yield Case("biases", _biased, quick=True, replay=True)
    yield Case("biases_frozen", _biased, (HALF,), frozen=BIASES, lse_gradient=True)
    yield Case("biases_exact", lambda m: _biased(m, (4, 10), "exact"), (HALF,))
    yield Case("biases_cyclic", lambda m: _biased(m, (9, 9), "cyclic"), (HALF,))
    yield Case(
        "global_bias_alone", lambda m: image(m, (4, 7), 2, num_global=1, biases=BIASES[1:]), (HALF,)
    )
    yield Case("forbidding_bias", _forbidding_bias, (HALF,))
    yield from _neighbors()
    yield Case("exact_globals", lambda m: image(m, (2, 37), 1, "exact", num_global=3), (HALF,))
    yield Case("exact_column", lambda m: image(m, (70, 1), 2, "exact"), (HALF,))
    yield Case("exact_window_12", lambda m: image(m, (2, 30), 12, "exact"), (HALF,))
    yield Case("window_1", lambda m: image(m, (3, 5), 1), (HALF,))
    yield Case("window_12", lambda m: image(m, (12, 26), 12), (HALF,))
    yield Case("window_past_grid", lambda m: image(m, (3, 5), 7), (HALF,))
    yield Case(
        "biases_past_grid",
        lambda m: image(m, (3, 4), 6, batch=2, num_global=1, biases=BIASES),
        (HALF,),
    )
    yield Case(
        "huge_window",
        lambda m: image(m, (3, 5), 2**31 - 1, "exact", num_global=1, biases=BIASES[1:]),
        (HALF,),
    )
    yield Case("longformer", lambda m: image(m, (14, 14), 7, head_size=48), (HALF, BRAIN))
    yield Case(
        "unit_scale",
        lambda m: image(m, (40, 40), 8, batch=2, heads=12) | {"scale": 1.0},
        (SINGLE,),
        large=True,
    )
    yield Case(
        "many_images",
        lambda m: image(
            m, (28, 28), 7, batch=19, heads=3, num_global=1, biases=BIASES, head_size=32
        ),
        (HALF,),
        large=True,
    )
    yield Case(
        "large_grid", lambda m: image(m, (1, 4), 1, batch=33000, heads=2), (HALF,), large=True
    )
