"""Launches the `split_k` kernels."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from attn_dispatch.plugin import Device, Problem, Result, SplitKArgs
from attn_dispatch_triton.launch import VECTOR_BYTES, Launch, aligned, row_alignment
from attn_dispatch_triton.limits import dot_precision, interpreting, nvidia_generation
from attn_dispatch_triton.split_k.addresses import PART_TAIL
from attn_dispatch_triton.split_k.attend import attend_parts
from attn_dispatch_triton.split_k.merge import merge_parts
from attn_dispatch_triton.split_k.schedule import cdiv, choose_schedule
from attn_dispatch_triton.split_k.tiling import (
    bias_alignment,
    choose_tiling,
    key_channels,
    power_of_two,
)
from attn_dispatch_triton.split_k.variant import Variant

MERGE_ELEMENTS = 8192
# Small merges take few warps, so that all their programs are on the chip at once.
MERGE_WARP_ELEMENTS = 1024


class _Launches(NamedTuple):
    attend: Launch
    merge: Launch | None
    workspace_floats: int
    copies: bool = False
    """Whether q, k or v has to be copied first."""


def _alignment(tensor: Tensor) -> int:
    return row_alignment(tensor.shape[-1], tensor.dtype)


def _strides(prefix: str, axes: str, tensor: Any, unit: int = 1) -> dict[str, int | None]:
    """Named strides in `unit`s: 0 where an axis broadcasts, and None if there is no tensor."""
    names = [f"{prefix}_{axis}" for axis in axes.split()]
    if not isinstance(tensor, Tensor):
        return dict.fromkeys(names)
    named = zip(names, tensor.shape, tensor.stride(), strict=False)
    return {name: stride // unit if size > 1 else 0 for name, size, stride in named}


def _values_in_keys(k: Tensor, v: Tensor) -> bool:
    """Whether the first tile of a key is its value. fp8 values are faster read again, in pairs."""
    if k.data_ptr() != v.data_ptr() or k.stride() != v.stride() or k.itemsize == 1:
        return False
    size = v.shape[3]
    return size <= k.shape[3] and size == power_of_two(size) == key_channels(k.shape[3])[0]


def _prepare(device: Device, args: SplitKArgs, out: Tensor, precision: str) -> _Launches:
    q, k, v, lens, starts, table = args[:6]
    batch, heads, queries, head_size = q.shape
    kv_heads, group = k.shape[1], heads // k.shape[1]
    values_in_keys = _values_in_keys(k, v)
    tiling = choose_tiling(args, device, values_in_keys)
    schedule = choose_schedule(args, tiling)
    rows, row_tiles = group * queries, cdiv(group * queries, tiling.rows)
    variant = Variant(
        HEAD_SIZE=head_size,
        VALUE_SIZE=v.shape[3],
        PAGE_SIZE=0 if table is None else k.shape[2],
        BLOCK_M=tiling.rows,
        BLOCK_N=tiling.keys,
        GRAIN=tiling.grain,
        BLOCK_D=tiling.channels,
        REST_D=tiling.more_channels,
        BLOCK_V=tiling.value_channels,
        Q_ALIGN=_alignment(q),
        K_ALIGN=_alignment(k),
        V_ALIGN=_alignment(v),
        OUT_ALIGN=_alignment(out),
        BIAS_ALIGN=bias_alignment(args.bias),
        PRECISION=precision,
        BALANCED=schedule.splits is None,
        OVERLAP=nvidia_generation(device) >= 90 and not interpreting(),
        FROM_FIRST_KEY=starts is None and args.window is None,
        MASK_EDGES_ONLY=tiling.warps_own_rows,
        BIASED=args.bias is not None,
        FP8=k.dtype != q.dtype,
        PAIRED=tiling.paired,
        VALUES_IN_KEYS=values_in_keys,
    )
    common: dict[str, Any] = {
        **_strides("out", "batch head query", out, variant.OUT_ALIGN),
        **_strides("v_scale", "stride", args.v_scale),
        "kv_heads": kv_heads,
        "group": group,
        "queries": queries,
        "programs": schedule.programs,
        "splits": schedule.splits or 0,
    }
    attend = Launch(
        attend_parts,
        (schedule.programs * row_tiles,),
        **common,
        **_strides("q", "batch head query", q, variant.Q_ALIGN),
        **_strides("k", "slab head key", k, variant.K_ALIGN),
        **_strides("v", "slab head key", v, variant.V_ALIGN),
        **_strides("lens", "stride", lens),
        **_strides("starts", "stride", starts),
        **_strides("table", "batch page", table),
        **_strides("bias", "batch head query key", args.bias, variant.BIAS_ALIGN),
        **_strides("sinks", "stride", args.sinks),
        **_strides("k_scale", "stride", args.k_scale),
        batches=batch,
        capacity=args.capacity,
        pages=k.shape[0],
        causal=int(args.causal),
        window=args.window and min(args.window, args.capacity),
        scale=args.scale,
        softcap=args.softcap,
        C=Variant(*map(tl.constexpr, variant)),
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )
    if schedule.splits == 1:
        return _Launches(attend, None, 0)
    owners = schedule.programs if variant.BALANCED else batch * kv_heads
    channels = min(tiling.value_channels, MERGE_ELEMENTS // schedule.merge_parts)
    merge = Launch(
        merge_parts,
        (owners * rows, cdiv(variant.VALUE_SIZE, channels)),
        **common,
        tile_rows=tiling.rows,
        VALUE_SIZE=variant.VALUE_SIZE,
        ALIGN=variant.OUT_ALIGN,
        BALANCED=variant.BALANCED,
        OVERLAP=variant.OVERLAP,
        BLOCK_V=variant.BLOCK_V,
        PARTS=schedule.merge_parts,
        CHANNELS=channels,
        num_stages=1,
        num_warps=min(4, cdiv(schedule.merge_parts * channels, MERGE_WARP_ELEMENTS)),
        **({"launch_pdl": True} if variant.OVERLAP else {}),
    )
    part = rows * (variant.BLOCK_V + PART_TAIL.value)
    floats = 2 * (part + row_tiles) if variant.BALANCED else part
    return _Launches(attend, merge, schedule.programs * floats)


def forward(problem: Problem, args: SplitKArgs, result: Result) -> None:
    args = args.without_repeated_heads()
    q, k, v = args[:3]
    # The problem fixes the strides, so the addresses decide what is copied and what is shared.
    q_at, k_at, v_at, precision = q.data_ptr(), k.data_ptr(), v.data_ptr(), dot_precision(problem)
    offsets = q_at % VECTOR_BYTES, k_at % VECTOR_BYTES, v_at % VECTOR_BYTES
    key = ("split_k", offsets, k_at == v_at, precision)
    if (launches := problem.memo.get(key)) is None or launches.copies:
        q, k, v = aligned(q), aligned(k), aligned(v)
    if launches is None:
        copies = q is not args.q or k is not args.k or v is not args.v
        prepared = _prepare(problem.device, args._replace(q=q, k=k, v=v), result.out, precision)
        launches = problem.memo[key] = prepared._replace(copies=copies)
    attend, merge, floats, _ = launches
    # With nothing to merge the workspace is not touched, and any fp32 tensor stands in for it.
    workspace = q.new_empty(floats, dtype=torch.float32) if merge else result.lse
    k_scale = 1.0 if args.k_scale is None else args.k_scale
    v_scale = 1.0 if args.v_scale is None else args.v_scale
    attend(
        q, k, v, args.kv_lens, args.kv_starts, args.page_table, args.bias, args.sinks,
        k_scale, v_scale, result.out, result.lse, workspace,
    )  # fmt: skip
    if merge:
        merge(workspace, v_scale, result.out, result.lse)
