"""Runs a call that holds DTensors: takes each rank's pieces, attends, and wraps the results."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from attn_dispatch._contract.tensors import dense_strides
from attn_dispatch._runtime import autocast, binding, indices
from attn_dispatch._runtime.dispatch import call
from attn_dispatch._select import registry
from attn_dispatch.distributed import _cache, _floyd, _heads
from attn_dispatch.distributed._agreement import Agreement
from attn_dispatch.distributed._axes import MERGED
from attn_dispatch.distributed._edits import shares_memory, watch_edits
from attn_dispatch.distributed._layout import Layout, find_layout
from attn_dispatch.distributed._ranges import regular_runs, take


def call_sharded(op: str, args: Sequence[Any], kwargs: Mapping[str, Any], backend: Any) -> Any:
    """What `call` returns for the whole tensors, as DTensors."""
    if torch.compiler.is_exporting() or torch.jit.is_tracing():
        raise NotImplementedError(
            f"{op}: a call on DTensors cannot be exported or traced. Call it on each "
            "rank's `.to_local()`."
        )
    first = next(value for value in (*args, *kwargs.values()) if isinstance(value, DTensor))
    mesh = first.device_mesh
    agreement = Agreement(op, mesh, first.device)
    with agreement.sharing_failure():
        spec = registry.op_spec(op)
        named = binding.bind(spec, args, kwargs)
        layout = find_layout(spec, named, mesh)
    if layout.moves_inputs:
        agreement.confirm(layout.description)

    ulysses = next((_heads.Ulysses(layout, mesh, dim) for dim in layout.dims("s")), None)
    with agreement.sharing_failure():
        pieces = {name: _piece(layout, mesh, name, named[name]) for name in layout.arguments}
        local = autocast.cast(spec.names("value"), {**named, **pieces})
        if ulysses:
            local = ulysses.to_heads(local)
        heads = ulysses.heads if ulysses else layout.share("h")
        results = _attend(layout, mesh, local, heads, backend)
    agreement.confirm(layout.description)

    if ulysses:
        results = tuple(map(ulysses.to_tokens, results))
    if merged := layout.dims(*MERGED):
        out, lse = _cache.merge_ranks(results[0], results[1], [mesh.get_group(d) for d in merged])
        out = out.to(layout.whole.problem.dtype)
        results = (out, lse) if "return_lse" in layout.whole.problem.options else (out,)
    wrapped = tuple(_wrap(layout, mesh, result, named) for result in results)
    if wrapped[0].requires_grad:
        shared = [named[name] for name in pieces if shares_memory(named[name], local[name])]
        wrapped = watch_edits(wrapped, shared, results_saved=not (ulysses or merged))
    return wrapped if len(wrapped) > 1 else wrapped[0]


def _piece(layout: Layout, mesh: DeviceMesh, name: str, value: Any) -> Any:
    """What this rank needs of an argument. Anything but a DTensor counts as replicated."""
    argument = layout.arguments[name]
    literal = not isinstance(value, Tensor)
    if literal:
        value = indices.from_literal(name, value)
    elif value.requires_grad and not isinstance(value, DTensor):
        value = DTensor.from_local(value, mesh, argument.placements)  # Sums its gradient.
    if isinstance(value, DTensor):
        if argument.gathered:
            value = value.redistribute(mesh, argument.placements)
        value = value.to_local(grad_placements=layout.grad_placements(argument))
    for axis, part in argument.cuts.items():
        value = take(value, axis, part)
    # Unlike a tensor on the host, a list can be captured in a CUDA graph.
    return value.tolist() if literal and value.numel() else value


def _attend(
    layout: Layout, mesh: DeviceMesh, local: Mapping[str, Any], heads: range, backend: Any
) -> tuple[Tensor, ...]:
    if _floyd.needs_blocks(layout, local):
        return _floyd.attend(layout, mesh, local, backend)
    parts: list[tuple[Tensor, ...]] = []
    for run in regular_runs(heads, layout.group):
        arguments = _heads.select(layout, local, heads, run)
        if layout.dims(*MERGED):
            parts.append(_cache.attend(layout, arguments, backend))
        else:
            result = call(layout.spec.name, **arguments, backend=backend)
            parts.append(result if isinstance(result, tuple) else (result,))
    if len(parts) == 1:
        return parts[0]
    return tuple(torch.cat(results, 1) for results in zip(*parts, strict=True))


def _wrap(layout: Layout, mesh: DeviceMesh, result: Tensor, named: Mapping[str, Any]) -> DTensor:
    """A DTensor with the strides that one device would return.

    DTensor decides from those whether a reshape is a view, so the shard must be in their order.
    """
    shape = torch.Size(layout.spec.result_shape(named)[: result.ndim])
    strides = dense_strides(named["q"], shape)
    order = sorted(range(result.ndim), key=lambda axis: -strides[axis])
    if not result.permute(order).is_contiguous():
        result = result.permute(order).contiguous().movedim(tuple(range(result.ndim)), order)
    return DTensor.from_local(result, mesh, layout.output_placements(), shape=shape, stride=strides)
