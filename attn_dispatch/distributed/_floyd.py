"""floyd on a rank's rows, with `k_jk` and `v_jk` gathered one block of columns at a time.

Columns are independent, so blocks need no merging. No block outlives its step: the backward
gathers it again, and sends its gradient to the ranks that own the pivots.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from attn_dispatch import dropout
from attn_dispatch._contract.tensors import accumulation_dtype
from attn_dispatch._runtime import binding
from attn_dispatch._runtime.autograd import refuse_second_derivative
from attn_dispatch._runtime.packing import pack
from attn_dispatch._runtime.plan import row_sum
from attn_dispatch.distributed._exchange import Pieces, exchange
from attn_dispatch.distributed._layout import Layout
from attn_dispatch.distributed._padding import Padding
from attn_dispatch.distributed._ranges import chunks, take

_PIVOTS, _COLUMNS = 2, 3


class _Blocks:
    """The steps of one call. It holds no argument, so that autograd decides what stays alive."""

    def __init__(self, layout: Layout, mesh: DeviceMesh, local: Mapping[str, Any], backend: Any):
        self.layout = layout
        self.options = {n: v for n, v in local.items() if n not in layout.arguments}
        self.backend = backend
        self.gradients = binding.wanted_gradients(layout.spec.names("value", "bias"), local)
        self.groups = {
            name: mesh.get_group(dim)
            for name, argument in layout.arguments.items()
            if (dim := argument.exchanged_on()) is not None
        }
        count = max((group.size() for group in self.groups.values()), default=1)
        self.columns = [c for c in chunks(range(layout.extents["k"]), count) if c] or [range(0)]

    def _pieces(self, name: str, columns: range) -> tuple[Pieces, Pieces]:
        ranks = self.groups[name].size()
        pivots = chunks(range(self.layout.extents["j"]), ranks)
        return Pieces(_COLUMNS, [range(len(columns))] * ranks), Pieces(_PIVOTS, pivots)

    def cut(self, name: str, tensor: Tensor, columns: range) -> Tensor:
        axis = self.layout.arguments[name].axes.find("k")
        return tensor if axis < 0 else take(tensor, axis, columns)

    def gather(self, tensors: tuple[Tensor, ...], columns: range) -> tuple[Any, ...]:
        """The leading arguments of the opaque ops for one block."""
        named = {}
        for name, tensor in zip(self.layout.arguments, tensors, strict=True):
            named[name] = self.cut(name, tensor, columns)
            if name in self.groups:
                named[name] = exchange(named[name], self.groups[name], *self._pieces(name, columns))
        if "lengths" in named:  # They may not exceed the block's own sizes.
            sizes = (*named["q"].shape[2:4], named["k_ij"].shape[3])
            named["lengths"] = named["lengths"].clamp(max=max(sizes))
        return pack("floyd", named | self.options, self.gradients, self.backend)

    def scatter(self, name: str, grad: Tensor, columns: range) -> Tensor:
        if name not in self.groups:
            return grad
        copies, pivots = self._pieces(name, columns)
        return exchange(grad, self.groups[name], pivots, copies)


class _BlockwiseFloyd(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, blocks: _Blocks, seeds: Tensor | None, *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        named = dict(zip(blocks.layout.arguments, tensors, strict=True))
        whole = blocks.layout.spec.new_result(named, bool(blocks.options.get("return_stats")))
        results = [result for result in whole if result is not None]
        calls: Iterator[tuple[Any, ...]] = (blocks.gather(tensors, c) for c in blocks.columns)
        try:
            for step, columns in enumerate(blocks.columns):
                seed = None if seeds is None else seeds[step]
                parts = torch.ops.attn_dispatch.forward.default(*next(calls), seed)
                for result, part in zip(results, parts, strict=False):
                    take(result, _COLUMNS, columns).copy_(part)
        except Exception:
            for _ in calls:  # The other ranks go on gathering until the vote at the end.
                pass
            raise
        ctx.blocks, ctx.ticket = blocks, parts[-1] if blocks.gradients else None
        ctx.save_for_backward(seeds, *results[:2], *tensors)
        ctx.mark_non_differentiable(*results[2:])
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None, *_: Any) -> Any:
        blocks: _Blocks = ctx.blocks
        seeds, out, lse, *tensors = ctx.saved_tensors
        inputs = dict(zip(blocks.layout.arguments, tensors, strict=True))
        totals: dict[str, Tensor] = {}
        with torch.no_grad():
            for step, columns in enumerate(blocks.columns):
                saved = (out, lse, grad_out, grad_lse)
                grads = torch.ops.attn_dispatch.backward(
                    *blocks.gather(tuple(tensors), columns),
                    None if seeds is None else seeds[step],
                    ctx.ticket,
                    *(None if t is None else take(t, _COLUMNS, columns) for t in saved),
                )
                for name in blocks.gradients:
                    _add(blocks, totals, name, inputs[name], columns, grads.pop(0))
            summed = [totals.pop(name).to(inputs[name].dtype) for name in blocks.gradients]
        tied = refuse_second_derivative(summed, (grad_out, grad_lse, *tensors))
        by_name = dict(zip(blocks.gradients, tied, strict=True))
        return None, None, *map(by_name.get, inputs)


def _add(
    blocks: _Blocks,
    totals: dict[str, Tensor],
    name: str,
    like: Tensor,
    columns: range,
    grad: Tensor,
) -> None:
    """Put a block's gradient in its columns, or add it if all blocks share the tensor."""
    grad = blocks.scatter(name, grad, columns)
    if len(blocks.columns) == 1:
        totals[name] = grad
        return
    if name not in totals:
        shared = "k" not in blocks.layout.arguments[name].axes
        dtype = accumulation_dtype(like.dtype) if shared else like.dtype
        totals[name] = torch.zeros_like(like, dtype=dtype)
    blocks.cut(name, totals[name], columns).add_(grad)


def _seeds(layout: Layout, mesh: DeviceMesh, steps: int) -> Tensor:
    """`[steps,1]`: equal on replicas, and different for every other shard and block.

    Kernels count rows and columns from 0 in each, so one seed would repeat one pattern.
    """
    seed, shard = dropout.draw_seed(layout.whole.device), 0
    for dim, split in enumerate(layout.splits):
        if split:
            shard = shard * layout.mesh_shape[dim] + layout.coordinate[dim]
        else:
            dist.broadcast(seed, group=mesh.get_group(dim), group_src=0)
    # The low half of a seed is added to the batch index; the high half is hashed on its own.
    numbers = torch.arange(shard * steps, (shard + 1) * steps, device=seed.device)
    return seed + (numbers[:, None] << 32)


def needs_blocks(layout: Layout, local: Mapping[str, Any]) -> bool:
    """Whether a plain call on the local tensors would not do."""
    if layout.spec.name != "floyd":
        return False
    exchanged = any(a.exchanged_on() is not None for a in layout.arguments.values())
    return exchanged or bool(
        local.get("dropout_p") or ("lengths" in layout.arguments and layout.dims("i"))
    )


def attend(
    layout: Layout, mesh: DeviceMesh, local: Mapping[str, Any], backend: Any
) -> tuple[Tensor, ...]:
    blocks = _Blocks(layout, mesh, local, backend)
    seeds = _seeds(layout, mesh, len(blocks.columns)) if local.get("dropout_p") else None
    padding = Padding(layout, local["lengths"]) if "lengths" in layout.arguments else None
    local = local if padding is None else padding.cleared(local)
    results = _BlockwiseFloyd.apply(blocks, seeds, *map(local.get, layout.arguments))
    out, lse, *row_max = results if padding is None else padding.finished(results)
    if row_max:
        return out, row_max[0], row_sum(lse.detach(), row_max[0])
    return (out, lse) if local.get("return_lse") else (out,)
