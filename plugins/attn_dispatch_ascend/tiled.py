"""block_sparse, sliding_tile and sliding_chunk_2d: gathered tiles on `npu_fusion_attention`.

Each tile of queries, with the keys that it visits, is one row of the vendor's batch.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from attn_dispatch.plugin import Problem, Result, Upstream, schedules
from attn_dispatch_ascend import conventions, limits, parts
from attn_dispatch_ascend.conventions import blanked, signed, vendor_scale

# Bounds a step's mask, and each of its gathered tensors, to this many elements.
MAX_SCORES = 1 << 25


def _one_head(tiles: Tensor) -> Tensor:
    return tiles[:, None].contiguous()


class _Tiles:
    """One step's operands in the layout BNSD."""

    def __init__(self, args: schedules.TiledArgs, step: schedules.Step) -> None:
        self.step = step
        self.options: dict[str, Any] = {"head_num": 1, "input_layout": "BNSD"}
        self.empty: Tensor | None = None
        if step.visible is not None:
            excluded, self.empty = conventions.split_mask(step.visible[:, None])
            full = excluded.expand(-1, -1, step.queries.shape[1], -1)
            self.options["atten_mask"] = full.contiguous()
        self.q = signed(self.rows(args.q), args.scale)
        self.k, self.v = (_one_head(step.read_keys(t)) for t in (args.k, args.v))

    def rows(self, tensor: Tensor) -> Tensor:
        """The tiles' part of a `[B,H,Sq,any]` tensor, with 0 where a query has no key."""
        return blanked(_one_head(self.step.read_queries(tensor)), self.empty)


def _all_tiles(args: schedules.TiledArgs) -> Iterator[_Tiles]:
    # A tile counts as at least D scores, so this also keeps a step within the vendor's batch.
    max_scores = min(MAX_SCORES, limits.FUSION_BATCH * args.q.shape[3])
    return (_Tiles(args, step) for step in schedules.steps(args, max_scores))


def outputs(args: schedules.TiledArgs) -> Iterator[parts.Output]:
    for tiles in _all_tiles(args):
        out, max_lanes, sum_lanes, *_ = torch.ops.npu.npu_fusion_attention(
            tiles.q, tiles.k, tiles.v, scale=vendor_scale(args.scale), **tiles.options
        )
        rows = conventions.from_vendor(out, max_lanes, sum_lanes, tiles.empty)
        yield parts.Output(tiles.step, rows.out[:, 0], rows.lse[:, 0])


def gradients(
    args: schedules.TiledArgs, result: Result, upstream: Upstream
) -> Iterator[parts.Gradients]:
    for tiles in _all_tiles(args):
        max_lanes, sum_lanes = conventions.statistics(tiles.rows(result.lse[..., None]))
        grad_q, grad_k, grad_v, *_ = torch.ops.npu.npu_fusion_attention_grad(
            tiles.q,
            tiles.k,
            tiles.v,
            tiles.rows(upstream.out),
            softmax_max=max_lanes,
            softmax_sum=sum_lanes,
            attention_in=tiles.rows(result.out),
            scale_value=vendor_scale(args.scale),
            **tiles.options,
        )
        grad_q = signed(grad_q, args.scale)
        yield parts.Gradients(tiles.step, grad_q[:, 0], grad_k[:, 0], grad_v[:, 0])


def forward(problem: Problem, args: schedules.TiledArgs, result: Result) -> None:
    result.out.zero_()
    result.lse.fill_(-math.inf)
    for step, out, lse in outputs(args):
        step.write_queries(result.out, out)
        step.write_queries(result.lse, lse)


def backward(
    problem: Problem,
    args: schedules.TiledArgs,
    result: Result,
    upstream: Upstream,
    grads: Mapping[str, Tensor],
) -> None:
    for grad in grads.values():
        grad.zero_()
    parts.add_gradients(grads, gradients(args, result, upstream))
