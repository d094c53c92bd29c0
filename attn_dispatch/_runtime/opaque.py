"""The two opaque torch ops through which traced code (`torch.compile`, export) calls kernels.

One pair serves every op, those of plugins included. Arguments travel as lists of tensors, ints
and floats, with a string that gives their structure, so ints may be symbolic. Validation and
selection happen when the op runs, so they add no guards and never go stale.
"""

import ast
import functools
import numbers
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from attn_dispatch import dropout
from attn_dispatch._contract.errors import InvalidInputError
from attn_dispatch._contract.kernel import Result
from attn_dispatch._contract.tensors import accumulation_dtype, empty_dense
from attn_dispatch._runtime import binding
from attn_dispatch._runtime.autograd import refuse_second_derivative
from attn_dispatch._runtime.plan import find_plan, row_sum
from attn_dispatch._select import override, registry

NO_TRANSFORMS = (
    "attn_dispatch supports neither torch.func transforms nor forward-mode derivatives. "
    "Fold the mapped axis into the batch, and use torch.autograd.grad."
)

_CALL = "str op, str structure, Tensor[] tensors, SymInt[] ints, float[] floats, str gradients"
_library = torch.library.Library("attn_dispatch", "DEF")
_TAGS = (torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag)
_library.define(f"forward({_CALL}, Tensor? seed) -> Tensor[]", tags=_TAGS)
_library.define(
    f"backward({_CALL}, Tensor? seed, Tensor? ticket, Tensor out, Tensor lse, "
    "Tensor? grad_out, Tensor? grad_lse) -> Tensor[]",
    tags=_TAGS,
)

# The settings under which a forward chose. Its ticket, an index into this list, lets the
# backward make the same choice after a `use_backend` block has ended.
_settings: list[tuple[override.Request, bool]] = []
_settings_lock = threading.Lock()


def _encode(name: str, value: Any, tensors: list[Any], ints: list[Any], floats: list[Any]) -> str:
    """A Python literal with `...`, 0, 0.0 and b'' for tensors, ints, floats and NumPy scalars."""
    if isinstance(value, Tensor):
        tensors.append(value)
        return "..."
    if value is None or isinstance(value, bool | str):
        return repr(value)
    if isinstance(value, int | torch.SymInt | numbers.Integral):
        ints.append(value)
        return "0"
    if isinstance(value, float | torch.SymFloat | numbers.Real):
        floats.append(value)
        return "0.0"
    if isinstance(value, list | tuple):
        return "(" + "".join([_encode(name, v, tensors, ints, floats) + "," for v in value]) + ")"
    if type(value).__module__ == "numpy" and value.ndim == 0:  # Dynamo makes these graph inputs.
        tensors.append(torch.as_tensor(value))
        return "b''"
    raise InvalidInputError(f"`{name}` is of type {type(value).__name__}; expected plain data.")


def pack(op: str, named: Mapping[str, Any], gradients: Sequence[str]) -> tuple[Any, ...]:
    """The leading arguments of both ops."""
    tensors: list[Tensor] = []
    ints: list[int] = []
    floats: list[float] = []
    items = [f"'{n}':" + _encode(n, value, tensors, ints, floats) for n, value in named.items()]
    return op, "{" + ",".join(items) + "}", tensors, ints, floats, ",".join(gradients)


_parse = functools.lru_cache(maxsize=256)(ast.literal_eval)


def _fill(shape: Any, supplies: Mapping[type, Iterator[Any]]) -> Any:
    if isinstance(shape, tuple):
        return tuple([_fill(part, supplies) for part in shape])
    if isinstance(shape, bytes):
        scalar = next(supplies[type(...)])
        return scalar.item() if type(scalar) is Tensor else scalar
    return next(supplies[type(shape)]) if type(shape) in supplies else shape


def _unpack(structure: str, *lists: Sequence[Any]) -> dict[str, Any]:
    supplies: dict[Any, Iterator[Any]] = dict(
        zip((type(...), int, float), map(iter, lists), strict=True)
    )
    return {name: _fill(shape, supplies) for name, shape in _parse(structure).items()}


def _names(gradients: str) -> tuple[str, ...]:
    return tuple(gradients.split(",")) if gradients else ()


def _ticket(settings: tuple[override.Request, bool]) -> Tensor:
    with _settings_lock:
        if settings not in _settings:
            _settings.append(settings)
        return torch.full((), _settings.index(settings), device="cpu")


def _current_settings(backend: object) -> tuple[override.Request, bool]:
    return override.requested(backend), torch.are_deterministic_algorithms_enabled()


def _forward(op: str, structure: str, *call: Any) -> list[Tensor]:
    *lists, gradients, seed = call
    named = _unpack(structure, *lists)
    request, deterministic = _current_settings(named.pop("backend"))
    plan = find_plan(op, named, request, _names(gradients), deterministic)
    with torch.no_grad():
        result = plan.forward(plan.args(tuple(named.values()), seed))
    returned = [tensor for tensor in result if tensor is not None]
    return [*returned, _ticket((request, deterministic))] if gradients else returned


def _fake_forward(op: str, structure: str, *call: Any) -> list[Tensor]:
    *lists, gradients, _ = call
    named = _unpack(structure, *lists)
    first = named[registry.op_spec(op).tensors[0].name]
    statistics = 2 if named.get("return_stats") else 1
    dtype = accumulation_dtype(first.dtype)
    returned = [empty_dense(first)]
    returned += [first.new_empty(first.shape[:-1], dtype=dtype) for _ in range(statistics)]
    return [*returned, torch.empty((), dtype=torch.int64, device="cpu")] if gradients else returned


def _shaped_like(argument: Tensor, grad: Tensor) -> Tensor:
    """Drop the axes of size 1 that the core put in front of the argument."""
    added = grad.ndim - argument.ndim
    return grad[(0,) * added] if added else grad


def _backward(op: str, structure: str, *call: Any) -> list[Tensor]:
    *lists, gradients, seed, ticket, out, lse, grad_out, grad_lse = call
    named = _unpack(structure, *lists)
    backend = named.pop("backend")
    standalone = ticket is None
    request, deterministic = _current_settings(backend) if standalone else _settings[int(ticket)]
    plan = find_plan(op, named, request, _names(gradients), deterministic, standalone)
    if standalone:
        plan.check_saved(out=out, grad_out=grad_out, lse=lse, grad_lse=grad_lse)
    with torch.no_grad():
        args = plan.args(tuple(named.values()), seed)
        grads = plan.backward(args, Result(out, lse.contiguous()), grad_out, grad_lse)
    return [_shaped_like(named[name], grads[name]) for name in _names(gradients)]


def _fake_backward(op: str, structure: str, *call: Any) -> list[Tensor]:
    named = _unpack(structure, *call[:3])
    return [empty_dense(named[name]) for name in _names(call[3])]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    op, structure, tensors, ints, floats, gradients, seed = inputs
    ctx.call = op, structure, ints, floats, gradients
    ctx.save_for_backward(seed, output[-1], output[0], output[1], *tensors)
    ctx.needing = [place for place, tensor in enumerate(tensors) if tensor.requires_grad]
    ctx.mark_non_differentiable(*output[2:])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, upstream: list[Tensor | None]) -> tuple[Any, ...]:
    op, structure, ints, floats, gradients = ctx.call
    saved = ctx.saved_tensors
    tensors = list(saved[4:])
    places = _unpack(structure, range(len(tensors)), ints, floats)
    if not {places[name] for name in _names(gradients)}.issuperset(ctx.needing):
        raise RuntimeError(
            f"this {op} call was traced with gradients for {gradients or 'nothing'}, and now more "
            "are wanted. Trace or export it with inputs that require them."
        )
    grad_lse = upstream[1] if places.get("return_lse") else None
    call = (op, structure, tensors, ints, floats, gradients, *saved[:4], upstream[0], grad_lse)
    with torch.no_grad():
        grads = torch.ops.attn_dispatch.backward(*call)
    tied = refuse_second_derivative(grads, (upstream[0], grad_lse, *tensors))
    by_place = {places[name]: grad for name, grad in zip(_names(gradients), tied, strict=True)}
    per_tensor = [by_place.get(place) for place in range(len(tensors))]
    # torch takes an empty list of any type for a list of tensors.
    return None, None, per_tensor, None if ints else [], None if floats else [], None, None


_library.impl("forward", _forward, "CompositeExplicitAutograd")
_library.impl("backward", _backward, "CompositeExplicitAutograd")
torch.library.register_fake("attn_dispatch::forward", _fake_forward, lib=_library)
torch.library.register_fake("attn_dispatch::backward", _fake_backward, lib=_library)
torch.library.register_autograd(
    "attn_dispatch::forward", _differentiate, setup_context=_save, lib=_library
)


@binding.constant_to_dynamo
def _roles(op: str) -> tuple[tuple[str, ...], ...]:
    """The names of the op's positional arguments, values, biases and seed."""
    spec = registry.op_spec(op)
    return spec.positional, *map(spec.names, ("value", "bias", "seed"))


@binding.constant_to_dynamo
def _mistake(op: str, positional: int, keywords: tuple[str, ...]) -> str:
    """What is wrong with the names in a call. Raised here, Dynamo would report its own error."""
    try:
        binding.bind(registry.op_spec(op), [None] * positional, dict.fromkeys(keywords))
    except InvalidInputError as error:
        return str(error)
    return ""


@binding.constant_to_dynamo
def _in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def _by_name(op: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    if mistake := _mistake(op, len(args), tuple(kwargs)):
        raise InvalidInputError(mistake)
    # The op has no formula for tangents, and torch would take them to be zero.
    if torch.compiler.is_dynamo_compiling() and _in_forward_mode():
        raise NotImplementedError(NO_TRANSFORMS)
    positional, values, _, _ = _roles(op)
    return binding.autocast(values, {**dict(zip(positional, args, strict=False)), **kwargs})


def forward_arguments(
    op: str, args: Sequence[Any], kwargs: Mapping[str, Any], backend: object
) -> tuple[Any, ...]:
    """The arguments of `torch.ops.attn_dispatch.forward` for a call."""
    named = _by_name(op, args, kwargs)
    _, values, biases, seeds = _roles(op)
    gradients = binding.wanted_gradients(values + biases, named)
    rate = named.get("dropout_p", 0) if seeds else 0
    dropping = not isinstance(rate, int | float) or rate != 0
    seed = dropout.draw_seed(named[values[0]].device) if dropping else None
    return *pack(op, {**named, "backend": backend}, gradients), seed


def call(op: str, args: Sequence[Any], kwargs: Mapping[str, Any], backend: object) -> Any:
    returned = torch.ops.attn_dispatch.forward(*forward_arguments(op, args, kwargs, backend))
    if kwargs.get("return_stats"):
        return returned[0], returned[2], row_sum(returned[1].detach(), returned[2])
    return (returned[0], returned[1]) if kwargs.get("return_lse") else returned[0]


def backward(
    op: str,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    backend: object,
    saved: tuple[Tensor, Tensor, Tensor, Tensor | None],
) -> tuple[Tensor, ...]:
    """The backward alone; `saved` is out, lse and their gradients."""
    named = _by_name(op, args, kwargs)
    _, values, biases, _ = _roles(op)
    gradients = [name for name in values + biases if named.get(name) is not None]
    named = {**named, "return_lse": saved[3] is not None, "backend": backend}
    with torch.no_grad():
        grads = torch.ops.attn_dispatch.backward(*pack(op, named, gradients), None, None, *saved)
    return tuple(grads)
