"""Draws the problems of `selection_sweep.py`, over the ops for which fast backends compete."""

import itertools
import math
import random
from collections.abc import Callable
from dataclasses import dataclass, fields

import torch

from attn_dispatch.bench.shapes import BlockSparse, Floyd, Inputs, Shape, SlidingTile, Triple
from attn_dispatch.bench.workloads import WORKLOADS

# Of a tiled forward. Less is mostly launches, and more only makes the sweep long.
FEWEST_FLOPS, MOST_FLOPS = 1e10, 2e12
MOST_ELEMENTS = 2**28
TILES = ((4, 4, 4), (1, 8, 8), (2, 8, 8), (4, 8, 8), (6, 8, 8), (3, 5, 7), (2, 6, 8))


@dataclass(frozen=True)
class Case:
    shape: Shape
    train: bool
    kv_heads: int = 0
    """0 is one for each query head."""
    mask: str = ""
    """For `block_sparse`: random in each head, one random mask for all, or a band."""

    @property
    def op(self) -> str:
        return self.shape.spec.name

    def inputs(self, device: str) -> Inputs:
        shape = self.shape
        inputs = shape.inputs(device)
        if self.kv_heads:
            inputs |= {name: inputs[name][:, : self.kv_heads].clone() for name in "kv"}
        if self.mask == "shared":
            inputs["block_mask"] = inputs["block_mask"][:1, :1].clone()
        elif self.mask == "band" and isinstance(shape, BlockSparse):
            blocks = torch.arange(shape.blocks, device=device)
            first = (blocks[:, None] - shape.top_k // 2).clamp(0, shape.blocks - shape.top_k)
            inputs["block_mask"] = ((first <= blocks) & (blocks < first + shape.top_k))[None, None]
        for leaf in shape.leaves(inputs).values():
            leaf.requires_grad_(self.train)
        return inputs

    def __str__(self) -> str:
        values = {field.name: getattr(self.shape, field.name) for field in fields(self.shape)}
        values |= {"kv_heads": self.kv_heads, "mask": self.mask}
        return " ".join(f"{name}={_word(value)}" for name, value in values.items() if value)


def _word(value: object) -> str:
    return "x".join(map(_word, value)) if isinstance(value, tuple) else str(value)


def _between(rng: random.Random, low: float, high: float) -> float:
    """Every doubling is equally likely."""
    return math.exp(rng.uniform(math.log(low), math.log(high)))


def _dtype(rng: random.Random) -> str:
    return rng.choice(("bf16", "bf16", "fp16"))


def _heads(rng: random.Random) -> tuple[int, int]:
    """Query heads, and key heads if they are fewer."""
    heads = rng.choice((2, 4, 8, 12, 16, 24, 32, 40))
    group = rng.choice([size for size in (1, 1, 1, 4, 8, heads) if heads % size == 0])
    return heads, heads // group if group > 1 else 0


def _fits(shape: Shape, tokens: int, keys_seen: int) -> bool:
    elements = shape.batch * shape.heads * tokens * shape.head_size
    return elements <= MOST_ELEMENTS and FEWEST_FLOPS <= 4 * elements * keys_seen <= MOST_FLOPS


def _block_sparse(rng: random.Random, train: bool) -> Case | None:
    heads, kv_heads = _heads(rng)
    size = rng.choice((64, 64, 64, 128, 128, 256))
    blocks = round(_between(rng, 2048, 131072) / size)
    top_k = max(2, round(blocks * _between(rng, 0.01, 0.5)))
    min_keys = rng.choice((0, 0, 0, size // 4))
    batch, head_size = rng.choice((1, 1, 2, 4)), rng.choice((64, 128))
    shape = BlockSparse(batch, heads, head_size, _dtype(rng), blocks, top_k, size, min_keys)
    mask = rng.choice(("random", "random", "shared", "band"))
    return Case(shape, train, kv_heads, mask) if _fits(shape, blocks * size, top_k * size) else None


def _triple(values: list[int]) -> Triple:
    t, h, w = values
    return t, h, w


def _sliding_tile(rng: random.Random, train: bool) -> Case | None:
    heads, kv_heads = _heads(rng)
    tile, even = rng.choice(TILES), rng.random() < 0.5
    canvas = [rng.randint(1, 32), rng.randint(16, 64), rng.randint(16, 80)]
    if even:
        canvas = [-(-size // side) * side for size, side in zip(canvas, tile, strict=True)]
    window = _triple([rng.choice((1, 3, 3, 5)) for _ in tile])
    text = rng.choice((0, 0, 77, 256))
    shape = SlidingTile(
        rng.choice((1, 1, 2)),
        heads,
        rng.choice((64, 128)),
        _dtype(rng),
        _triple(canvas),
        tile,
        (window,),
        text,
        order=rng.choice(("tile", "raster")) if even else "raster",
        text_first=text > 0 and rng.random() < 0.5,
        heads_inside=rng.random() < 0.5,
    )
    seen = math.prod(
        min(n * side, size) for n, side, size in zip(window, tile, canvas, strict=True)
    )
    fits = _fits(shape, math.prod(canvas) + text, seen + text)
    return Case(shape, train, kv_heads) if fits else None


def _floyd(rng: random.Random, train: bool) -> Case | None:
    # Only `triton` is fast on larger graphs.
    nodes = rng.randint(8, 64)
    batch = max(1, round(_between(rng, 2**14, 2**18) / nodes**2))
    option = rng.choice(("", "", "padded", "dropout", "bias", "lengths"))
    shape = Floyd(
        batch,
        rng.choice((2, 4, 6, 8)),
        rng.choice((16, 32, 64, 64, 128)),
        _dtype(rng),
        nodes,
        padded=option == "padded",
        dropout=0.1 * (option == "dropout"),
        bias=option == "bias",
        min_nodes=nodes // 3 * (option == "lengths"),
    )
    return Case(shape, train)


DRAWS: dict[str, Callable[[random.Random, bool], Case | None]] = {
    "block_sparse": _block_sparse,
    "sliding_tile": _sliding_tile,
    "floyd": _floyd,
}


def draw_cases(seed: int, count: int, ops: list[str]) -> list[Case]:
    """The ops in rotation, in training and inference by turns. No shape is a listed workload's."""
    rng, cases = random.Random(seed), list[Case]()
    taken = {workload.shape for workload in WORKLOADS["cuda"]}
    kinds = itertools.cycle(itertools.product((True, False), ops))
    for train, op in itertools.islice(kinds, count):
        while (case := DRAWS[op](rng, train)) is None or case.shape in taken:
            pass
        taken.add(case.shape)
        cases.append(case)
    return cases
