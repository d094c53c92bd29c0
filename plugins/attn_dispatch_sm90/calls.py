"""Translates a kernel call into the library's C structures, and makes it."""

import ctypes
import functools
import math
from collections.abc import Mapping

import torch
from torch import Tensor

from attn_dispatch.plugin import (
    BlockSparseArgs,
    Problem,
    Result,
    SlidingTileArgs,
    Upstream,
    unexpanded,
)
from attn_dispatch_sm90 import abi, eight_bit, library, limits, torch_private

Args = BlockSparseArgs | SlidingTileArgs

DTYPES = {torch.float16: abi.FLOAT16, torch.bfloat16: abi.BFLOAT16}
ALIGNMENT_BYTES, ALIGNMENT_ELEMENTS = 16, 8


def forward(problem: Problem, args: Args, result: Result) -> None:
    _run(problem, abi.FORWARD, args, result, {}, None)


def forward_8bit(problem: Problem, args: Args, result: Result) -> None:
    _run(problem, abi.FORWARD, args, result, {}, None, in_8_bits=True)


def backward(
    problem: Problem, args: Args, result: Result, upstream: Upstream, grads: Mapping[str, Tensor]
) -> None:
    tensors = {f"grad_{name}": grad for name, grad in grads.items()}
    tensors["grad_out"] = upstream.out_by_row()
    _run(problem, abi.BACKWARD, args, result, tensors, upstream.lse)


def _run(
    problem: Problem,
    direction: int,
    args: Args,
    result: Result,
    gradients: Mapping[str, Tensor],
    grad_lse: Tensor | None,
    in_8_bits: bool = False,
) -> None:
    key = ("sm90", direction, in_8_bits)
    if (template := problem.memo.get(key)) is None:
        template = describe(problem, direction)
        if in_8_bits and problem.op == "block_sparse":
            template.block_sparse.fewest_visits_for_8_bits = eight_bit.fewest_visits(problem)
        template = problem.memo.setdefault(key, template)
    call = abi.AttnCall.from_buffer_copy(template)
    device = args.q.device

    point_at_pattern(call, args)
    # Temporaries must outlast the launch, or the allocator would hand them out again.
    alive = []
    tensors = {"q": args.q, "k": args.k, "v": args.v, "out": result.out, **gradients}
    for name, tensor in tensors.items():
        tensor, strides = addressable(tensor)
        alive.append(tensor)
        setattr(call, name, (tensor.data_ptr(), *strides))

    kernels = library.installed()
    if in_8_bits:
        workspace_bytes, run = kernels.attn_sm90_workspace_bytes_8bit, kernels.attn_sm90_run_8bit
    else:
        workspace_bytes, run = kernels.attn_sm90_workspace_bytes, kernels.attn_sm90_run
    workspace = torch.empty(workspace_bytes(call), dtype=torch.uint8, device=device)
    call.workspace = workspace.data_ptr()
    call.scale = args.scale
    call.lse = result.lse.data_ptr()
    call.grad_lse = None if grad_lse is None else grad_lse.data_ptr()
    call.device = device.index
    call.stream = torch_private.stream_handle(device.index)
    if error := run(call):
        raise RuntimeError(f"The sm90 {problem.op} kernel could not start: {error.decode()}")


def describe(problem: Problem, direction: int) -> abi.AttnCall:
    """The fields that all calls of a problem share. It owns the windows that copies point to."""
    args = problem.args
    batch, heads, queries, head_size = args.q.shape
    call = abi.AttnCall(
        direction=direction,
        dtype=DTYPES[problem.dtype],
        head_size=head_size,
        batch=batch,
        heads=heads,
        kv_heads=args.k.shape[1],
        queries=queries,
        keys=args.k.shape[2],
        multiprocessors=problem.device.multiprocessors,
    )
    if isinstance(args, SlidingTileArgs):
        call.op = abi.SLIDING_TILE
        sides = [side for window in args.window for side in window]
        windows = (ctypes.c_int32 * len(sides))(*sides)
        tile = limits.tile_on_canvas(args)
        call.sliding_tile = (args.canvas, tile, args.order == "raster", args.text_first, windows)
    else:
        by_batch, by_head = strides_of(args.block_mask)[:2]
        if args.kv_block_sizes is not None:
            by_batch = by_batch or strides_of(args.kv_block_sizes)[0]
        call.op = abi.BLOCK_SPARSE
        call.block_sparse = (args.block_size, batch if by_batch else 1, heads if by_head else 1)
    return call


def point_at_pattern(call: abi.AttnCall, args: Args) -> None:
    """Fills in the tensors that say who sees whom."""
    if isinstance(args, SlidingTileArgs):
        call.sliding_tile.text_len = lengths_of(args.text_len)
    else:
        call.block_sparse.mask = args.block_mask.data_ptr()
        call.block_sparse.mask_strides = strides_of(args.block_mask)
        call.block_sparse.kv_block_sizes = lengths_of(args.kv_block_sizes)


def addressable(tensor: Tensor) -> tuple[Tensor, tuple[int, ...]]:
    """`tensor`, copied if TMA cannot address it, and its batch, head and token strides."""
    strides = _tma_strides(tensor.shape, tensor.stride())
    if strides and tensor.data_ptr() % ALIGNMENT_BYTES == 0:
        return tensor, strides
    distinct = unexpanded(tensor, 3)
    return addressable(distinct.clone(memory_format=torch.contiguous_format).expand(tensor.shape))


@functools.lru_cache(maxsize=256)
def _tma_strides(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[int, ...] | None:
    batch, head, token, column = broadcasting(shape, strides)
    if column != 1 or (batch | head | token) % ALIGNMENT_ELEMENTS:
        return None
    # Batch and head share one 32-bit TMA axis, in steps of their strides' common divisor.
    last_plane = ((shape[0] - 1) * batch + (shape[1] - 1) * head) // (math.gcd(batch, head) or 1)
    return (batch, head, token) if last_plane < 2**31 - 1 else None


@functools.lru_cache(maxsize=256)
def broadcasting(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[int, ...]:
    """The strides, with 0 for an axis of size 1."""
    return tuple(0 if size == 1 else stride for size, stride in zip(shape, strides, strict=True))


def strides_of(tensor: Tensor) -> tuple[int, ...]:
    return broadcasting(tensor.shape, tensor.stride())


def lengths_of(tensor: Tensor | None) -> tuple[int, ...]:
    return () if tensor is None else (tensor.data_ptr(), tensor.element_size(), *strides_of(tensor))
