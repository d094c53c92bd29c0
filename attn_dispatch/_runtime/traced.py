"""Makes a call through the opaque ops. Dynamo traces this module."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from attn_dispatch import dropout
from attn_dispatch._contract.errors import InvalidInputError
from attn_dispatch._contract.tensors import is_quantized
from attn_dispatch._runtime import autocast, binding, pins, torch_private
from attn_dispatch._runtime.opaque import ops
from attn_dispatch._runtime.packing import pack
from attn_dispatch._runtime.plan import row_sum
from attn_dispatch._runtime.torch_private import constant_to_dynamo
from attn_dispatch._select import registry

GRAPHED_DEVICES = ("cuda",)
NO_TRANSFORMS = (
    "attn_dispatch supports neither torch.func transforms nor forward-mode derivatives. "
    "Fold the mapped axis into the batch, and use torch.autograd.grad."
)


@constant_to_dynamo
def _roles(op: str) -> tuple[tuple[str, ...], ...]:
    """The names of the op's positional arguments, values, biases, seed and factors."""
    spec = registry.op_spec(op)
    return spec.positional, *map(spec.names, ("value", "bias", "seed", "factor"))


@constant_to_dynamo
def _mistake(op: str, positional: int, keywords: tuple[str, ...]) -> str:
    """What is wrong with the names in a call. Raised here, Dynamo would report its own error."""
    try:
        binding.bind(registry.op_spec(op), [None] * positional, dict.fromkeys(keywords))
    except InvalidInputError as error:
        return str(error)
    return ""


@constant_to_dynamo
def _in_forward_mode() -> bool:
    return bool(torch_private.forward_level() >= 0)


def _by_name(op: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """As `binding.prepare`, with the spec kept from Dynamo, which would guard on all of it."""
    if mistake := _mistake(op, len(args), tuple(kwargs)):
        raise InvalidInputError(mistake)
    # The op has no formula for tangents, and torch would take them to be zero.
    if torch.compiler.is_dynamo_compiling() and _in_forward_mode():
        raise NotImplementedError(NO_TRANSFORMS)
    positional, values = _roles(op)[:2]
    return autocast.cast(values, {**dict(zip(positional, args, strict=False)), **kwargs})


def _is_compiling() -> bool:
    return torch.compiler.is_dynamo_compiling() and not _is_exporting()


def _pin(tensors: Sequence[Tensor]) -> str:
    """Empty unless the call may be replayed, since a pin costs a compilation for each value."""
    replayed = any(_may_be_replayed(tensor.device.type) for tensor in tensors)
    return pins.current if replayed else ""


@constant_to_dynamo
def _may_be_replayed(device_type: str) -> bool:
    return device_type in GRAPHED_DEVICES and torch_private.compiler_may_use_cuda_graphs()


@constant_to_dynamo
def _is_exporting() -> bool:
    return torch.compiler.is_exporting()


def forward_arguments(
    op: str, args: Sequence[Any], kwargs: Mapping[str, Any], backend: object
) -> tuple[Any, ...]:
    """The arguments of `torch.ops.attn_dispatch.forward` for a call."""
    named = _by_name(op, args, kwargs)
    _, values, biases, seeds, factors = _roles(op)
    gradients = binding.wanted_gradients(values + biases + factors, named)
    rate = named.get("dropout_p", 0) if seeds else 0
    dropping = not isinstance(rate, int | float) or rate != 0
    seed = dropout.draw_seed(named[values[0]].device) if dropping else None
    return *pack(op, named, gradients, backend), seed


def call(op: str, args: Sequence[Any], kwargs: Mapping[str, Any], backend: object) -> Any:
    arguments = forward_arguments(op, args, kwargs, backend)
    if _is_compiling():
        returned = ops.forward_compiled(*arguments, _pin(arguments[2]))
    else:
        returned = ops.forward.default(*arguments)
    if kwargs.get("return_stats"):
        return returned[0], returned[2], row_sum(returned[1].detach(), returned[2])
    return (returned[0], returned[1]) if kwargs.get("return_lse") else returned[0]


def backward(
    op: str,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    backend: object,
    saved: tuple[Tensor, Tensor, Tensor, Tensor | None],
) -> tuple[Any, ...]:
    """The backward alone; `saved` is out, lse and their gradients."""
    named = _by_name(op, args, kwargs)
    _, values, biases = _roles(op)[:3]
    given = [name for name in values + biases if named.get(name) is not None]
    gradients = [n for n in given if not (isinstance(named[n], Tensor) and is_quantized(named[n]))]
    packed = pack(op, {**named, "return_lse": saved[3] is not None}, gradients, backend)
    with torch.no_grad():
        if _is_compiling():
            grads = ops.backward_compiled(*packed, _pin(saved[:1]), *saved)
        else:
            grads = ops.backward(*packed, None, None, *saved)
    return tuple([grads[gradients.index(name)] if name in gradients else None for name in given])
