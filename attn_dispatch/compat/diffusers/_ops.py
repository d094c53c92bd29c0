"""The router's work as opaque torch ops, for `torch.compile`.

The step, and so the windows, follow from the value of `timestep`, which traced code cannot see.
These ops decide when they run: one graph serves every step, layer, canvas and schedule.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attn_dispatch import InvalidInputError
from attn_dispatch.compat.diffusers._router import router_for
from attn_dispatch.compat.diffusers._ticket import CALL_SIZE, Call, host_integers

_TAGS = (torch.Tag.cudagraph_unsafe, torch.Tag.needs_exact_strides)
_BACKENDS: list[str | None] = []
"""A forward names its partner by a place here, since an op returns only tensors."""


def _begin(
    key: Tensor, timestep: Tensor, positions: Tensor | None, sizes: Sequence[int], gradients: bool
) -> Tensor:
    text, *canvas = sizes
    found = canvas if positions is None else positions
    return router_for(key.tolist()[0]).begin(timestep, found, text, gradients).numbers()


_begin_op = torch.library.custom_op(
    "attn_dispatch::diffusers_begin", _begin, mutates_args=(), tags=_TAGS
)


@_begin_op.register_fake
def _(key: Tensor, *others: Any) -> Tensor:
    if torch.compiler.is_exporting():  # In traced code, torch 2.11 says so under `compile` too.
        raise RuntimeError(
            "a sparsified model cannot be exported: its windows are chosen in this process."
        )
    return key.new_empty(CALL_SIZE)


def begin(key: Tensor, timestep: Tensor, found: Any, text: int) -> Tensor:
    """The numbers of a `Call`. `found` is the canvas, or the tokens' positions."""
    positions, canvas = (found.detach(), ()) if isinstance(found, Tensor) else (None, found)
    if any([side is None for side in canvas]):  # noqa: C419 - Dynamo takes a list.
        raise InvalidInputError("the canvas is unknown: pass `num_frames`, `height` and `width`.")
    run = _begin_op if torch.compiler.is_compiling() else _begin
    return run(key, timestep.detach(), positions, [text, *canvas], torch.is_grad_enabled())


def _layer_call(numbers: Tensor, layer: Tensor, *inputs: Any) -> Any:
    call = Call.from_numbers(numbers)
    return router_for(call.router).layer_call(call, layer.tolist()[0], *inputs)


def _by_token(tensor: Tensor) -> Tensor:
    """With the strides that the compiler was promised, which the kernels' results already have."""
    return tensor.transpose(1, 2).contiguous()


def _empty_by_token(like: Tensor) -> Tensor:
    return like.new_empty(like.transpose(1, 2).shape)


@torch.library.custom_op("attn_dispatch::diffusers_forward", mutates_args=(), tags=_TAGS)
def _forward(
    numbers: Tensor,
    layer: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    scale: float | None,
    training: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """The output as `[B,S,H,D]`, and for the backward the LSE and the backend."""
    call = _layer_call(numbers, layer, q, k, v, mask, scale)
    out, lse, backend = call.run_for_backward() if training else (call.run(), q.new_empty(0), None)
    if backend not in _BACKENDS:
        _BACKENDS.append(backend)
    return _by_token(out), lse.contiguous(), host_integers([_BACKENDS.index(backend)])


@_forward.register_fake
def _(numbers: Tensor, layer: Tensor, q: Tensor, *others: Any) -> tuple[Tensor, Tensor, Tensor]:
    wide = torch.promote_types(q.dtype, torch.float32)
    lse = q.new_empty(q.shape[:3], dtype=wide) if others[-1] else q.new_empty(0)
    return _empty_by_token(q), lse, layer.new_empty(1)


@torch.library.custom_op("attn_dispatch::diffusers_backward", mutates_args=(), tags=_TAGS)
def _backward(
    numbers: Tensor,
    layer: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    scale: float | None,
    out: Tensor,
    lse: Tensor,
    backend: Tensor,
    grad_out: Tensor,
) -> list[Tensor]:
    call = _layer_call(numbers, layer, q, k, v, mask, scale)
    out, grad_out = out.transpose(1, 2), grad_out.transpose(1, 2)
    return list(map(_by_token, call.backward(out, lse, grad_out, _BACKENDS[backend.tolist()[0]])))


_backward.register_fake(lambda *arguments: list(map(_empty_by_token, arguments[2:5])))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs[:6], *output)
    ctx.scale = inputs[6]
    ctx.mark_non_differentiable(*output[1:])


def _differentiate(ctx: Any, grad_out: Tensor, *unused: Any) -> tuple[Tensor | None, ...]:
    saved = ctx.saved_tensors
    grads = _backward(*saved[:6], ctx.scale, *saved[6:], grad_out)
    return None, None, *(grad.transpose(1, 2) for grad in grads), None, None, None


_forward.register_autograd(_differentiate, setup_context=_save)


def attend(
    numbers: Tensor,
    layer: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    scale: float | None,
) -> Tensor:
    """One layer's attention on `[B,H,S,D]`, in place of SDPA."""
    if torch.is_autocast_enabled(q.device.type) and q.dtype != torch.float64:
        q, k, v = [t.to(torch.get_autocast_dtype(q.device.type)) for t in (q, k, v)]
    if not torch.compiler.is_compiling():
        return _layer_call(numbers, layer, q, k, v, mask, scale).run()
    training = torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad)
    return _forward(numbers, layer, q, k, v, mask, scale, training)[0].transpose(1, 2)
