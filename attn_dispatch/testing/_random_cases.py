"""Seeded random cases: shapes around tile edges, layouts, masks, options and magnitudes."""

import math
from collections.abc import Callable, Iterator
from random import Random
from typing import Any

import torch

from attn_dispatch._contract.case import Case, Maker
from attn_dispatch.testing.cases import (
    block_sparse,
    eight_bits,
    floyd,
    sliding_chunk_2d,
    sliding_tile,
    split_k,
)
from attn_dispatch.testing.cases._common import (
    channels_outside,
    heads_inside,
    offset_by_one,
    relaid,
)

Call = dict[str, Any]

# Few pairs, so that cases share compiled kernels.
_FORMATS = [(torch.float16, 64), (torch.bfloat16, 128)] * 2 + [(torch.float32, 48)]
_MORE_FORMATS = {
    "sliding_tile": [(torch.bfloat16, 64), (torch.float16, 128)] * 2,
    "floyd": [(torch.bfloat16, 32)] * 2,
}

_MODEL_TILES = ((4, 4, 4), (1, 8, 8), (2, 8, 8), (3, 8, 8), (4, 8, 8), (6, 8, 8), (3, 5, 5))
# The dense formula in fp64, and Triton's interpreter, must stay quick.
_MOST_VIDEO_SCORES = 3072**2
_MOST_TILES = 48


def _with_gaps(tensor: torch.Tensor) -> torch.Tensor:
    wide = torch.cat([tensor.float(), torch.full_like(tensor.float(), math.nan)], -1)
    return wide.to(tensor.dtype)[..., : tensor.shape[-1]]


_LAYOUTS = (torch.clone, heads_inside, _with_gaps) * 2 + (offset_by_one, channels_outside)


def _near_edge(rng: Random, most: int) -> int:
    """A size up to `most`, usually within one of a tile's edge."""
    edge = rng.choice([e for e in (1, 16, 32, 64, 128, 192, 256, 512, 1024) if e <= most])
    near = edge + rng.randint(-1, 1) if rng.random() < 0.7 else rng.randint(1, most)
    return min(max(near, 1), most)


def _heads(rng: Random) -> dict[str, int]:
    kv_heads = rng.randint(1, 2)
    return {"heads": kv_heads * rng.choice((1, 1, 2, 3)), "kv_heads": kv_heads}


def _floyd(rng: Random, make: Maker, head_size: int, std: float) -> Call:
    sizes = [_near_edge(rng, most) for most in (129, 65, 17)]
    rng.shuffle(sizes)
    shape = (rng.randint(1, 2), rng.randint(1, 2), *sizes)
    if rng.random() < 0.5:
        call = floyd.operands(
            make, shape[0], shape[1], shape[2], shape[3], shape[4], head_size, std
        )
    else:  # A small graph, as FloydNet makes it. A CPU's share of the suite stays quick.
        nodes = _near_edge(rng, 64 if make.device.type != "cpu" else 20)
        shape = (rng.randint(1, 3), shape[1], nodes, nodes, nodes)
        call = floyd.projected(make, shape[0], shape[1], nodes, head_size, std)
    most = max(shape[2:])
    lengths = make.ints([rng.choice((0, most, *[_near_edge(rng, most)] * 4)) for _ in call["q"]])

    def broadcast() -> list[int]:
        return [rng.choice((1, size)) for size in shape][rng.choice((0, 0, 2, 4)) :]

    options: Call = {
        "mask": make.chance(*broadcast(), p=rng.choice((0.1, 0.7))),
        "bias": make.randn(*broadcast()),
        "softcap": rng.choice((2.0, 30.0)),
        "dropout_p": rng.choice((0.15, 0.5)),
    }
    if len(set(shape[2:])) == 1 and rng.random() < 0.6:
        options["mask"] = floyd.padding_mask(lengths.flip(0).clamp(min=1), most)
    chosen = rng.choice(
        [(), ("mask",), ("bias",), ("bias",), ("mask", "dropout_p"), tuple(options)]
    )
    call |= {name: options[name] for name in chosen}
    return floyd.with_lengths(call, lengths) if rng.random() < 0.6 else call


def _block_sparse(rng: Random, make: Maker, head_size: int, std: float) -> Call:
    batch, heads, size = rng.randint(1, 2), _heads(rng), rng.choice((64, 64, 128, 256))
    lengths = _near_edge(rng, 400), _near_edge(rng, 700)
    call = make.qkv(
        batch, heads.pop("heads"), lengths[0], head_size, kv_length=lengths[1], std=std, **heads
    )
    leading = [rng.choice((1, n)) for n in call["q"].shape[:2]]
    blocks = [-(-length // size) for length in lengths]
    mask = make.chance(*leading, *blocks, p=rng.choice((0.2, 0.6, 1.0)))
    call |= {"block_mask": rng.choice((mask, mask[0], channels_outside(mask))), "block_size": size}
    if rng.random() < 0.4:
        return call
    valid = [
        [rng.choice((0, size, size, _near_edge(rng, size))) for _ in range(blocks[1])]
        for _ in range(rng.choice((1, batch)))
    ]
    return block_sparse.with_valid_sizes(call, make.ints(valid))


def _tiled_canvas(rng: Random, most_tokens: int) -> tuple[tuple[int, ...], list[int]]:
    """A tile, and how many of it lie on each axis."""
    tile: tuple[int, ...] = rng.choice(_MODEL_TILES)
    if rng.random() < 0.4:
        tile = rng.randint(1, 5), rng.randint(1, 9), rng.randint(1, 11)
    counts = [rng.randint(1, most) for most in rng.sample((7, 4, 3), 3)]
    while math.prod(counts) > min(_MOST_TILES, most_tokens // math.prod(tile)):
        counts[rng.choice([axis for axis, count in enumerate(counts) if count > 1])] -= 1
    return tile, counts


def _sliding_tile(rng: Random, make: Maker, head_size: int, std: float) -> Call:
    batch, options = rng.choice((1, 1, 2)), dict[str, Any](_heads(rng))
    tile, counts = _tiled_canvas(rng, math.isqrt(_MOST_VIDEO_SCORES // batch // options["heads"]))
    order = rng.choice(("tile", "raster", "raster", "raster"))
    ragged = order == "raster" and rng.random() < 0.85
    canvas = tuple(n * t - ragged * rng.randrange(t) for n, t in zip(counts, tile, strict=True))
    windows = [
        counts if rng.random() < 0.2 else [rng.choice((1, 1, 1, 3, 3, 5, n)) for n in counts]
        for _ in range(options["heads"])
    ]
    if rng.random() < 0.7:
        options["text"] = text = _near_edge(rng, 300)
        lengths = [rng.choice((0, text, *[_near_edge(rng, text)] * 2)) for _ in range(batch)]
        options["text_len"] = rng.choice((None, lengths[0], make.ints(lengths)))
    window = rng.choice((windows, windows, windows[0]))
    options |= {"batch": batch, "head_size": head_size, "std": std}
    options["text_first"] = rng.random() < 0.5
    return sliding_tile.video(make, canvas, tile, window, order, **options)


_IMAGE_MODES = ("chunk", "chunk", "exact", "cyclic")


def _sliding_chunk_2d(rng: Random, make: Maker, head_size: int, std: float) -> Call:
    window, mode = rng.choice((1, 2, 3, 4, 5, 7, 7, 8, 11, 12)), rng.choice(_IMAGE_MODES)
    chunks = max(3, 24 // window)
    nx, ny = (
        window * rng.randint(3, chunks) if mode == "cyclic" else rng.randint(1, 33) for _ in "xy"
    )
    num_global, biases = rng.choice(
        ((0, ()), (1, ()), (rng.randint(1, 3), sliding_chunk_2d.BIASES))
    )
    options: Call = {"batch": rng.randint(1, 2), "head_size": head_size, "std": std, **_heads(rng)}
    call = sliding_chunk_2d.image(
        make, (nx, ny), window, mode, num_global=num_global, biases=biases, **options
    )
    if mode != "exact" and rng.random() < 0.4:
        offset = [rng.randint(-1, 1) for _ in "xy"]
        call["neighbor"] = rng.choice((offset, make.ints(offset)))
    return call


# Few combinations, for the same reason as `_FORMATS`. Each pair of options meets in the last.
_DECODERS = (
    (),
    ("window", "softcap"),
    ("window", "sinks"),
    ("bias",),
    ("fp8",),
    ("value_size",),
    ("window", "softcap", "bias", "sinks"),
    ("window", "softcap", "bias", "sinks", "fp8", "value_size"),
)


def _split_k(rng: Random, make: Maker, head_size: int, std: float) -> Call:
    page_size = rng.choice((0, 0, 16, 128))
    capacity = -(-_near_edge(rng, 1500) // (page_size or 1)) * (page_size or 1)
    lens = [
        rng.choice((0, capacity, *[_near_edge(rng, capacity)] * 3))
        for _ in range(rng.randint(1, 4))
    ]
    starts = rng.choice((None, [rng.randint(0, length) for length in lens]))
    options: Call = {"queries": rng.choice((1, 1, 2, 5, 16)), "head_size": head_size, "std": std}
    chosen = rng.choice(_DECODERS)
    if "window" in chosen:
        options["window"] = _near_edge(rng, capacity + 1)
    if "value_size" in chosen:
        options["value_size"] = {48: 80, 64: 32, 128: 64}[head_size]
    call = split_k.cache(make, capacity, lens, starts, **options, **_heads(rng))
    call["causal"] = "window" in chosen or rng.random() < 0.7
    call["num_splits"] = rng.choice((None, None, 1, 7))
    shape = (*call["q"].shape[:3], capacity)
    if "softcap" in chosen:
        call["softcap"] = rng.choice((2.0, 50.0))
    if "sinks" in chosen:
        call["sinks"] = make.randn(shape[1], std=rng.choice((1, 8)))
    if "bias" in chosen:
        sizes = [rng.choice((1, size, size)) for size in shape][rng.choice((0, 0, 1, 3)) :]
        call = split_k.biased(make, call, *sizes, holes=rng.choice((0, 0.3)))
    call = split_k.paged(make, call, page_size) if page_size else call
    if "fp8" not in chosen:
        return call
    per_head = [make.randn(call["k"].shape[1]).float().exp() / 16 for _ in "kv"]
    scales = rng.choice((per_head, per_head, [s[0] for s in per_head], (0.07, 3.0), (None, None)))
    return split_k.quantized(call, *scales)


_BUILDERS: dict[str, Callable[[Random, Maker, int, float], Call]] = {
    "floyd": _floyd,
    "block_sparse": _block_sparse,
    "sliding_tile": _sliding_tile,
    "sliding_chunk_2d": _sliding_chunk_2d,
    "split_k": _split_k,
}


def _make_hard_to_scale(rng: Random, make: Maker, call: Call) -> None:
    for name, change in eight_bits.DATA.items():
        # With the other changes, those two would leave nothing to check, or overflow.
        if name not in ("all_zero", "far_from_one") and rng.random() < 0.25:
            change(make, call)


def random_case(op: str, seed: int, permission: str = "") -> Case:
    formats = _FORMATS + _MORE_FORMATS.get(op, [])
    dtype, head_size = formats[seed % len(formats)]

    def build(make: Maker) -> Call:
        rng = Random(f"{op} {seed}")
        call = _BUILDERS[op](rng, make, head_size, rng.choice((0.1, 1, 1, 1, 4, 16)))
        if permission == "allow_8bit":
            _make_hard_to_scale(Random(f"data {seed}"), make, call)
        call["scale"] = rng.choice((None, None, 0.05, -0.2))
        call = relaid(call, lambda tensor: rng.choice(_LAYOUTS)(tensor))
        return call | {"return_stats": True} if op == "floyd" and rng.random() < 0.15 else call

    rng = Random(seed)
    return Case(
        f"random_{seed}",
        build,
        (dtype,),
        quick=True,
        grad_out=rng.choice(_LAYOUTS),
        lse_gradient=rng.random() < 0.3,
        frozen=rng.choice(((), ("bias", *sliding_chunk_2d.BIASES))),
        padded_queries=floyd.padded_pairs if op == "floyd" else None,
    )


def random_cases(op: str, count: int) -> Iterator[Case]:
    return (random_case(op, seed) for seed in range(count if op in _BUILDERS else 0))
