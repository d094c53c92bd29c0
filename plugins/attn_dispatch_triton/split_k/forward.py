"""Launches the `split_k` kernels."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn_dispatch.plugin import Device, Problem, Result, SplitKArgs
from attn_dispatch_triton.launch import Launch, aligned, row_alignment
from attn_dispatch_triton.limits import dot_precision, interpreting
from attn_dispatch_triton.split_k import kernels
from attn_dispatch_triton.split_k.schedule import cdiv, choose_schedule, choose_tiling

MERGE_ELEMENTS = 8192


class _Launches(NamedTuple):
    attend: Launch
    merge: Launch | None
    workspace_floats: int


def _overlaps_launches(device: Device) -> bool:
    """Whether the merge can be put on the chip while the parts are still being computed."""
    if device.vendor != "nvidia" or interpreting():
        return False
    return int(device.architecture.removeprefix("sm_")) >= 90


def _strides(prefix: str, axes: str, tensor: Tensor, unit: int) -> dict[str, int]:
    named = zip(axes.split(), tensor.stride(), strict=False)
    return {f"{prefix}_{axis}": stride // unit for axis, stride in named}


def _prepare(device: Device, args: SplitKArgs, out: Tensor, precision: str) -> _Launches:
    q, k, v, lens, starts, table = args[:6]
    batch, heads, queries, head_size = q.shape
    kv_heads, group = k.shape[1], heads // k.shape[1]
    rows, unit = group * queries, row_alignment(head_size, q.dtype)
    tiling = choose_tiling(args, device)
    schedule = choose_schedule(args, tiling)
    balanced, overlap = schedule.splits is None, _overlaps_launches(device)
    common: dict[str, Any] = {
        **_strides("out", "batch head query", out, unit),
        "kv_heads": kv_heads,
        "group": group,
        "queries": queries,
        "programs": schedule.programs,
        "splits": schedule.splits or 0,
        "HEAD_SIZE": head_size,
        "ALIGN": unit,
        "BALANCED": balanced,
        "OVERLAP": overlap,
        "BLOCK_D": tiling.channels,
    }
    attend = Launch(
        kernels.attend_parts,
        (schedule.programs * cdiv(rows, tiling.rows),),
        **common,
        **_strides("q", "batch head query", q, unit),
        **_strides("k", "slab head key", k, unit),
        **_strides("v", "slab head key", v, unit),
        lens_stride=0 if lens is None else lens.stride(0),
        starts_stride=0 if starts is None else starts.stride(0),
        table_batch=0 if table is None else table.stride(0),
        table_page=0 if table is None else table.stride(1),
        batches=batch,
        capacity=args.capacity,
        pages=k.shape[0],
        causal=int(args.causal),
        scale_log2=args.scale * math.log2(math.e),
        BLOCK_M=tiling.rows,
        BLOCK_N=tiling.keys,
        PRECISION=precision,
        PAGE_SIZE=0 if table is None else k.shape[2],
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )
    if schedule.splits == 1:
        return _Launches(attend, None, 0)
    owners = schedule.programs if balanced else batch * kv_heads
    channels = min(tiling.channels, MERGE_ELEMENTS // schedule.merge_parts)
    merge = Launch(
        kernels.merge_parts,
        (owners * rows, cdiv(head_size, channels)),
        **common,
        PARTS=schedule.merge_parts,
        CHANNELS=channels,
        num_stages=1,
        **({"launch_pdl": True} if overlap else {}),
    )
    part = rows * (tiling.channels + kernels.PART_TAIL.value)
    return _Launches(attend, merge, schedule.programs * (2 * part + 2 if balanced else part))


def forward(problem: Problem, args: SplitKArgs, result: Result) -> None:
    args = args.without_repeated_heads()
    q, k, v = aligned(args.q), aligned(args.k), aligned(args.v)
    precision = dot_precision(problem)
    key = ("split_k", q.stride(), k.stride(), v.stride(), precision)
    if (launches := problem.memo.get(key)) is None:
        args = args._replace(q=q, k=k, v=v)
        launches = problem.memo[key] = _prepare(problem.device, args, result.out, precision)
    attend, merge, floats = launches
    # With nothing to merge the workspace is not touched, and any fp32 tensor stands in for it.
    workspace = q.new_empty(floats, dtype=torch.float32) if merge else result.lse
    attend(
        q, k, v, args.kv_lens, args.kv_starts, args.page_table, result.out, result.lse, workspace
    )
    if merge:
        merge(workspace, result.out, result.lse)
