"""sliding_chunk_2d: chooses among its three walks, and launches the main loops with it."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from attn_dispatch.plugin import Problem, Result, SlidingChunk2dArgs, Upstream
from attn_dispatch_triton.tiled import (
    chunk_bias,
    chunk_bias_gradient,
    chunk_neighbor,
    chunk_patches,
    chunk_walk,
)
from attn_dispatch_triton.tiled.chunk_neighbor import Offset
from attn_dispatch_triton.tiled.chunk_window import centre, uses_patches, within_grid
from attn_dispatch_triton.tiled.driver import Describe, Pass, run_backward, run_forward
from attn_dispatch_triton.tiled.partials import MOST_PARTS
from attn_dispatch_triton.tiled.schedule import reciprocal_of, schedule_for
from attn_dispatch_triton.tiled.tiling import Stage, Walk, choose_tiling

# A part of a global token's walk has about this many tokens: a few chunks' worth of work.
PART_TOKENS = 1024


def _global_parts(args: SlidingChunk2dArgs) -> tuple[int, int]:
    """Into how many parts a global token's walk is cut, and the tokens of each."""
    if not args.num_global:
        return 0, 0
    tokens = args.q.shape[2]
    # Many global tokens fill the card by themselves, and would need a large workspace.
    most = min(MOST_PARTS, max(1, tokens // (8 * args.num_global)))
    part_tokens = -(-tokens // (min(most, -(-tokens // PART_TOKENS)) * 128)) * 128
    return -(-tokens // part_tokens), part_tokens


def _device_functions(problem: Problem, patched: bool, biased: bool) -> dict[str, Any]:
    walk: Any = chunk_walk if problem.args.neighbor is None else chunk_neighbor
    functions = {"own": chunk_walk.own, "start": walk.start, "visit": walk.visit}
    has_ptx = problem.device.type == "cuda" and problem.device.vendor == "nvidia"
    if patched:
        functions["start"] = chunk_patches.start
        functions["mask"] = chunk_patches.ptx_mask if has_ptx else chunk_patches.portable_mask
    if biased:
        functions["bias"] = walk.ptx_bias if has_ptx else walk.portable_bias
    return functions


def _describe(offset: Offset, problem: Problem, stage: Stage) -> Pass:
    args = within_grid(problem.args)
    (nx, ny), window = args.grid, args.window
    biased, masked = chunk_bias.needs_table(args), uses_patches(args)
    walk = Walk(biased, masked)
    if args.neighbor is not None:
        walk = Walk(biased, short=True, tokens=window**2)
    tiling = choose_tiling(problem, stage, walk=walk)
    patch = chunk_patches.cheapest(args, tiling, biased) if masked else None
    height, width = patch or (window, window)
    columns = min(width, ny) + (biased and min(width, ny) % 2)
    parts, part_tokens = _global_parts(args)
    divisors = {
        "parts": parts,
        "across": -(-ny // width),
        "per_patch": -(-min(height, nx) * columns // tiling.rows),
        "columns": columns,
        "alike": chunk_patches.alike(args),
    }
    grid = chunk_walk.Grid(
        nx=nx,
        ny=ny,
        window=window,
        cyclic=args.mode == "cyclic",
        num_global=args.num_global,
        part_tokens=part_tokens,
        global_programs=parts * -(-args.num_global // tiling.rows),
        patch_height=height,
        patch_width=width,
        by_window=chunk_walk.width_reciprocal(window),
        by_rest=chunk_walk.width_reciprocal(ny % window),
        table_stride=chunk_bias.table_stride(args),
        margin=chunk_bias.margin(args),
        **divisors,
        **{f"by_{name}": reciprocal_of(value) for name, value in divisors.items()},
        **offset._asdict(),
    )
    functions = _device_functions(problem, patch is not None, biased)
    # Only beside so short a walk is the global tokens' code worth a compilation without it.
    shares_rows = args.num_global > 0 or args.neighbor is None
    return Pass(
        schedule_for(stage, tiling, shares_rows=shares_rows, **functions),
        tiling,
        tiles=grid.global_programs + -(-nx // height) * grid.across * grid.per_patch,
        geometry=grid,
        shared_rows=args.num_global,
        parts=parts,
    )


@functools.lru_cache(maxsize=64)
def _describer(offset: Offset) -> Describe:
    """One object for each offset, since a problem keeps its passes under it."""
    return functools.partial(_describe, offset)


def forward(problem: Problem, args: SlidingChunk2dArgs, result: Result) -> None:
    args = within_grid(args)
    offset, neighbor = chunk_neighbor.for_launch(args.neighbor)
    tables = chunk_bias.table(problem, args), neighbor
    run_forward(problem, args, result, _describer(offset), tables)


def backward(
    problem: Problem,
    args: SlidingChunk2dArgs,
    result: Result,
    upstream: Upstream,
    grads: Mapping[str, Tensor],
) -> None:
    given, args = args, within_grid(args)
    if args is not given and "rel_bias" in grads:
        grads = {**grads, "rel_bias": centre(grads["rel_bias"].zero_(), args.window)}
    offset, neighbor = chunk_neighbor.for_launch(args.neighbor)
    table = chunk_bias.table(problem, args)
    inputs = run_backward(
        problem, args, result, upstream, grads, _describer(offset), lambda _: (table, neighbor)
    )
    if table is not None and ("rel_bias" in grads or "global_bias" in grads):
        chunk_bias_gradient.write_gradients(problem, args, inputs, table, grads)
