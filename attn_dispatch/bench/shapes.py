"""Problem sizes for each op, and the seeded random inputs that they stand for."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from attn_dispatch._contract.errors import InvalidInputError
from attn_dispatch._contract.spec import OpSpec
from attn_dispatch._contract.tensors import is_quantized
from attn_dispatch.bench.draw import Draw
from attn_dispatch.ops import block_sparse, floyd, sliding_chunk_2d, sliding_tile, split_k

Inputs = dict[str, Any]
"""Keyword arguments for `attn_dispatch.call`."""

Triple = tuple[int, int, int]

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


@dataclass(frozen=True)
class Shape(ABC):
    """The sizes and options of one problem. Its fields are what `bench --shape` can set."""

    spec: ClassVar[OpSpec[Any]]

    batch: int = 1
    heads: int = 1
    head_size: int = 64
    dtype: str = "bf16"

    def inputs(self, device: str) -> Inputs:
        return self._draw(Draw(device, DTYPES[self.dtype]))

    def leaves(self, inputs: Inputs) -> Inputs:
        """The differentiable tensors among `inputs`."""
        given = (name for name in self.spec.names("value", "bias") if name in inputs)
        return {name: inputs[name] for name in given if not is_quantized(inputs[name])}

    def upstream(self, device: str, like: Tensor) -> Tensor:
        """A gradient for the output, whose shape is that of `like`."""
        return Draw(device, like.dtype, seed=1).normal(*like.shape)

    @abstractmethod
    def _draw(self, draw: Draw) -> Inputs: ...


@dataclass(frozen=True)
class Floyd(Shape):
    """`n` nodes, of which `rows` (0: all) are on the I axis.

    `padded` gives what a model passes: slices of one projection and a padding mask. `bias` adds
    a learned one for each head and pair (i, j). `min_nodes` spreads `lengths` from that to `n`.
    """

    spec = floyd.SPEC

    n: int = 100
    rows: int = 0
    padded: bool = False
    dropout: float = 0.0
    bias: bool = False
    min_nodes: int = 0

    def _draw(self, draw: Draw) -> Inputs:
        batch, heads, n, size = self.batch, self.heads, self.n, self.head_size
        rows = self.rows or n
        lengths = zip(self.spec.names("value"), (rows, rows, rows, n, n), strict=True)
        inputs: Inputs
        if self.padded:
            if rows > n:
                raise InvalidInputError(f"rows is {rows}; a padded batch has at most n = {n}")
            parts = draw.normal(batch, n, n, 5, heads, size).permute(3, 0, 4, 1, 2, 5)
            inputs = {name: parts[i, :, :, :length] for i, (name, length) in enumerate(lengths)}
            nodes = draw.integers(max(1, 9 * n // 10), max(1, n - 1), batch)
            real = torch.arange(n, device=draw.device) < nodes[:, None]
            inputs["mask"] = real[:, None, :rows, None, None] & real[:, None, None, None, :]
        else:
            inputs = {name: draw.normal(batch, heads, length, n, size) for name, length in lengths}
        if self.dropout:
            inputs["dropout_p"] = self.dropout
        if self.bias:
            inputs["bias"] = draw.normal(1, heads, rows, 1, n)
        if self.min_nodes > n:
            raise InvalidInputError(f"min_nodes is {self.min_nodes}; a graph has at most n = {n}")
        if self.min_nodes:
            spread = torch.linspace(self.min_nodes, n, batch, device=draw.device).round().int()
            inputs["lengths"] = spread[draw.permutation(batch)]
        return inputs


def _permission(allow_8bit: bool) -> Inputs:
    return {"allow_8bit": True} if allow_8bit else {}


def _top_blocks(scores: Tensor, count: int) -> Tensor:
    chosen = scores.topk(count, dim=-1).indices
    return torch.zeros_like(scores, dtype=torch.bool).scatter_(-1, chosen, True)


@dataclass(frozen=True)
class BlockSparse(Shape):
    """Each of `blocks` query blocks picks `top_k` random key blocks.

    With `min_keys`, a key block holds from that many to `block_size` valid keys.
    """

    spec = block_sparse.SPEC

    blocks: int = 64
    top_k: int = 8
    block_size: int = 64
    min_keys: int = 0
    allow_8bit: bool = False

    def _draw(self, draw: Draw) -> Inputs:
        inputs = draw.qkv(self.batch, self.heads, self.blocks * self.block_size, self.head_size)
        scores = draw.uniform(self.batch, self.heads, self.blocks, self.blocks)
        inputs.update(block_mask=_top_blocks(scores, self.top_k), block_size=self.block_size)
        if self.min_keys > self.block_size:
            raise InvalidInputError(f"min_keys is {self.min_keys}; a block has {self.block_size}")
        if self.min_keys:
            sizes = draw.integers(self.min_keys, self.block_size, self.blocks)
            inputs["kv_block_sizes"] = sizes[None]
        return inputs | _permission(self.allow_8bit)


@dataclass(frozen=True)
class SmoothVideo(Shape):
    """A video in 4x4x4 blocks, short at the edges, that pick the `top_k` most alike.

    Queries and keys share a spatially smooth field, so neighbouring blocks choose alike, as they
    do in a trained model.
    """

    spec = block_sparse.SPEC

    canvas: Triple = (21, 30, 52)
    top_k: int = 125
    allow_8bit: bool = False

    def _draw(self, draw: Draw) -> Inputs:
        edges = [(side - torch.arange(0, side, 4)).clamp(max=4) for side in self.canvas]
        sizes = torch.cartesian_prod(*edges).prod(-1).to(draw.device, torch.int32)
        grid = [len(edge) for edge in edges]
        coarse = draw.normal(self.batch * self.heads, self.head_size, *(-(-n // 3) for n in grid))
        field = functional.interpolate(coarse.float(), grid, mode="trilinear")
        field = field.view(self.batch, self.heads, self.head_size, len(sizes), 1).movedim(2, -1)

        inputs = draw.qkv(self.batch, self.heads, len(sizes) * 64, self.head_size)
        means = []
        for name in ("q", "k"):
            blocks = inputs[name].unflatten(2, (-1, 64)).add_(field.to(draw.dtype))
            means.append(blocks.mean(3, dtype=torch.float32))
        mask = _top_blocks(means[0] @ means[1].mT, self.top_k)
        inputs.update(block_mask=mask, block_size=64, kv_block_sizes=sizes[None])
        return inputs | _permission(self.allow_8bit)


@dataclass(frozen=True)
class SlidingTile(Shape):
    """`windows` holds one window for all heads, or one for each.

    `heads_inside` gives what a model passes: views of `[B,S,H,D]` tensors.
    """

    spec = sliding_tile.SPEC

    canvas: Triple = (18, 48, 80)
    tile: Triple = (6, 8, 8)
    windows: tuple[Triple, ...] = ((3, 3, 3),)
    text: int = 0
    order: str = "tile"
    text_first: bool = False
    heads_inside: bool = False
    allow_8bit: bool = False

    def upstream(self, device: str, like: Tensor) -> Tensor:
        if like.is_contiguous():  # As a peer's own padded copies are.
            return super().upstream(device, like)
        return self._tensor(Draw(device, like.dtype, seed=1))

    def _tensor(self, draw: Draw) -> Tensor:
        tokens = math.prod(self.canvas) + self.text
        if self.heads_inside:
            return draw.normal(self.batch, tokens, self.heads, self.head_size).transpose(1, 2)
        return draw.normal(self.batch, self.heads, tokens, self.head_size)

    def _draw(self, draw: Draw) -> Inputs:
        return {
            **{name: self._tensor(draw) for name in ("q", "k", "v")},
            "canvas": self.canvas,
            "tile": self.tile,
            "window": self.windows[0] if len(self.windows) == 1 else self.windows,
            "order": self.order,
            "text_first": self.text_first,
            **_permission(self.allow_8bit),
        }


@dataclass(frozen=True)
class SlidingChunk(Shape):
    """`biases` adds the relative bias, and the global one if it has tokens.

    `shifted` gives `neighbor=(0, 1)`: a side, which has more keys on the grid than a corner.
    """

    spec = sliding_chunk_2d.SPEC

    grid: tuple[int, int] = (56, 56)
    window: int = 7
    num_global: int = 0
    biases: bool = False
    mode: str = "chunk"
    shifted: bool = False

    def _draw(self, draw: Draw) -> Inputs:
        tokens = self.num_global + math.prod(self.grid)
        inputs = draw.qkv(self.batch, self.heads, tokens, self.head_size)
        inputs.update(grid=self.grid, window=self.window, num_global=self.num_global)
        inputs.update(mode=self.mode, neighbor=(0, 1) if self.shifted else None)
        if self.biases:
            inputs["rel_bias"] = draw.normal(self.heads, 4 * self.window - 1, 4 * self.window - 1)
            if self.num_global:
                inputs["global_bias"] = draw.normal(self.heads, self.num_global)
        return inputs


@dataclass(frozen=True)
class SplitK(Shape):
    """`ragged` draws lengths from 1 to `keys`; `page_size` scatters the cache over pages.

    `fp8` stores it in 8 bits with a scale for each head. `bias` is one for each head and key.
    """

    spec = split_k.SPEC

    kv_heads: int = 1
    queries: int = 1
    keys: int = 4096
    ragged: bool = False
    page_size: int = 0
    value_size: int = 0
    fp8: bool = False
    window: int = 0
    softcap: float = 0.0
    bias: bool = False
    sinks: bool = False

    def _draw(self, draw: Draw) -> Inputs:
        inputs: Inputs = {"q": draw.normal(self.batch, self.heads, self.queries, self.head_size)}
        # Drawn before the cache, so that a paged workload has the lengths of its padded twin.
        if self.ragged:
            inputs["kv_lens"] = draw.integers(1, self.keys, self.batch)
        slabs, length = self.batch, self.keys
        if self.page_size:
            slabs, length = self.batch * -(-self.keys // self.page_size), self.page_size
            inputs["page_table"] = draw.permutation(slabs).int().view(self.batch, -1)
        for name, size in (("k", self.head_size), ("v", self.value_size or self.head_size)):
            inputs[name] = draw.normal(slabs, self.kv_heads, length, size)
            if self.fp8:
                inputs[name] = inputs[name].mul_(64).to(split_k.FP8)
                inputs[f"{name}_scale"] = (draw.uniform(self.kv_heads) + 0.5) / 64
        if self.bias:
            inputs["bias"] = draw.normal(1, self.heads, 1, slabs * length // self.batch)
        if self.sinks:
            inputs["sinks"] = draw.normal(self.heads) + math.log(self.keys)
        options = {"window": self.window, "softcap": self.softcap}
        return inputs | {name: value for name, value in options.items() if value}
