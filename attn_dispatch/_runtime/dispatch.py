"""`call`, `backward` and `explain`."""

import operator
import sys
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo.guards import TensorGuards
from torch.autograd import forward_ad

from attn_dispatch._contract import checks
from attn_dispatch._contract.device import KNOWN_DEVICES, Device
from attn_dispatch._contract.errors import InvalidInputError
from attn_dispatch._runtime import binding, opaque
from attn_dispatch._runtime.autograd import attend, outputs
from attn_dispatch._runtime.plan import Plan, find_plan, remember
from attn_dispatch._select import override, registry, selector
from attn_dispatch._select.override import BackendNames, requested
from attn_dispatch._select.registry import plans

_PLAIN_TENSORS = (Tensor, torch.nn.Parameter)
_SCALARS = {type(None), bool, int, float, str}
_PLANS_PER_KEY = 4
_grad_enabled = torch.is_grad_enabled
_deterministic = torch._C._get_deterministic_algorithms
_compiling = torch.compiler.is_dynamo_compiling
_dispatch_modes = torch._C._len_torch_dispatch_stack
_transforming = torch._C._are_functorch_transforms_active


def _any_dtensor(values: Iterable[Any]) -> bool:
    subclassed = [v for v in values if isinstance(v, Tensor) and type(v) not in _PLAIN_TENSORS]
    module = sys.modules.get("torch.distributed.tensor") if subclassed else None
    return module is not None and any(isinstance(t, module.DTensor) for t in subclassed)


def call(op: str, /, *args: Any, backend: BackendNames | None = None, **kwargs: Any) -> Any:
    """Run the op named `op` on the best kernel that the tensors' device has.

    The other arguments are those of the op's own function, such as `attn_dispatch.floyd`.
    `backend` is a name or an ordered list; nothing outside it is used.

    Raises:
        InvalidInputError: the call is wrong on every backend.
        NoBackendError: no allowed backend can serve it.
    """
    if _compiling():
        if _any_dtensor((*args, *kwargs.values())):
            from attn_dispatch.distributed._compiled import call_outside_graph

            return call_outside_graph(op, *args, backend=backend, **kwargs)
        return opaque.call(op, args, kwargs, backend)
    # Modes and transforms expect to see every torch op, which a kernel called directly is not.
    if (
        _dispatch_modes()
        or _transforming()
        or forward_ad._current_level >= 0
        or type(op) is not str
    ):
        return _new_call(None, op, args, kwargs, backend)
    # The short way: a rough key finds a few recent plans, and their guards tell which one fits.
    values = (*args, *kwargs.values())
    rough: list[Any] = [op, requested(backend), _grad_enabled(), _deterministic(), *kwargs]
    tensors = []
    for value in values:
        if isinstance(value, Tensor):
            tensors.append(value)
            rough.append(value.numel())
        elif type(value) in _SCALARS:
            rough.append((type(value), value))  # 1, 1.0 and True are equal, but not all valid.
        else:
            rough.append(repr(value))
    key = tuple(rough)
    for fits, plan, under_autocast in plans.get(key, ()):
        if fits(*tensors) and not (under_autocast and plan.needs_cast()):
            return _run(plan, values)
    return _new_call(key, op, args, kwargs, backend)


def _run(plan: Plan, values: tuple[Any, ...]) -> Any:
    args = plan.args(values)
    if plan.problem.gradients:
        return attend((plan, args), *args[: plan.tensor_count])
    result = plan.forward(args)
    return outputs(plan, result) if plan.returns_more else result[0]


def _new_call(
    key: Hashable | None, op: str, args: tuple[Any, ...], kwargs: Mapping[str, Any], backend: Any
) -> Any:
    tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
    _refuse_transforms(tensors)
    if _any_dtensor(tensors):
        from attn_dispatch.distributed._dtensor import call_sharded

        return call_sharded(op, args, kwargs, backend)
    spec = registry.op_spec(op)
    named = binding.bind(spec, args, kwargs)
    if key is None or torch.jit.is_tracing() or any(type(t) not in _PLAIN_TENSORS for t in tensors):
        return opaque.call(op, args, kwargs, backend)
    cast = binding.autocast(spec.names("value"), named)
    gradients = binding.wanted_gradients(spec.names("value", "bias"), cast)
    with registry.lock:
        plan = find_plan(op, cast, requested(backend), gradients, _deterministic())
        # Lists of lengths change with every call, and would flood the cache.
        listed = any(isinstance(named.get(name), list | tuple) for name in spec.names("index"))
        if not listed and all(cast[name] is value for name, value in named.items()):
            under_autocast = binding.autocast_dtype(cast[spec.tensors[0].name]) is not None
            entry = (_guard(tensors), plan, under_autocast)
            remember(key, (entry, *plans.get(key, ()))[:_PLANS_PER_KEY])
    return _run(plan, tuple(cast.values()))


def _guard(tensors: list[Tensor]) -> Callable[..., bool]:
    """A check, in C++, that other tensors match these.

    It covers type, dtype, device, sizes, strides, requires_grad and the dispatch keys, which say
    whether autocast is on.
    """
    if len(set(map(id, tensors))) == len(tensors):
        return TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    singles = [_guard([tensor]) for tensor in tensors]  # One guard refuses a repeated tensor.
    return lambda *others: all(map(operator.call, singles, others))


def _refuse_transforms(tensors: list[Tensor]) -> None:
    if _transforming() or (
        forward_ad._current_level >= 0
        and any(forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors)
    ):
        raise NotImplementedError(opaque.NO_TRANSFORMS)


def backward(
    op: str,
    grad_out: Tensor,
    /,
    *args: Any,
    out: Tensor,
    lse: Tensor,
    grad_lse: Tensor | None = None,
    backend: BackendNames | None = None,
    **kwargs: Any,
) -> tuple[Tensor, ...]:
    """The gradients of a call, without autograd.

    Give the forward's arguments, and the `out` and `lse` that it returned under `return_lse`.
    The result has one gradient for each of the op's value tensors, in the op's order, and then
    one for each bias that was given.
    """
    for name, tensor in (
        ("grad_out", grad_out),
        ("out", out),
        ("lse", lse),
        ("grad_lse", grad_lse),
    ):
        if not isinstance(tensor, Tensor) and (tensor is not None or name != "grad_lse"):
            raise checks.wrong(name, f"is of type {type(tensor).__name__}", "a tensor")
    if _any_dtensor((grad_out, out, lse, grad_lse, *args, *kwargs.values())):
        raise NotImplementedError("`backward` takes no DTensors. Use `call` and autograd.")
    if kwargs.get("dropout_p"):
        fix = "Only autograd keeps the forward's dropout pattern."
        raise checks.wrong("dropout_p", f"is {kwargs['dropout_p']}", "0 in `backward`", fix)
    options = {n: v for n, v in kwargs.items() if n not in ("return_lse", "return_stats")}
    return opaque.backward(op, args, options, backend, (out, lse, grad_out, grad_lse))


def explain(
    op: str,
    /,
    *args: Any,
    backend: BackendNames | None = None,
    device: Device | str | None = None,
    **kwargs: Any,
) -> selector.Choice:
    """What `call` would choose for these arguments, and why. No kernel runs.

    `device`, a record or a name such as "a100", stands in for the device of the tensors, which
    may then be meta tensors. For a device that this machine lacks, every backend's software is
    taken to be installed.
    """
    if _any_dtensor((*args, *kwargs.values())):
        raise NotImplementedError(
            "`explain` takes no DTensors, since each rank chooses for its own part of the work. "
            "Pass tensors of that part's shapes."
        )
    if isinstance(device, str):
        device = KNOWN_DEVICES[checks.one_of("device", device.lower(), tuple(KNOWN_DEVICES))]
    elif device is not None and not isinstance(device, Device):
        raise InvalidInputError(f"`device` is {device!r}; expected a Device record or a name.")
    spec = registry.op_spec(op)
    named = binding.autocast(spec.names("value"), binding.bind(spec, args, kwargs))
    gradients = binding.wanted_gradients(spec.names("value", "bias"), named)
    problem = binding.describe_call(spec, named, gradients, _deterministic(), device)
    elsewhere = device is not None and device not in registry.devices_of(device.type)
    return selector.choose(problem, override.parse(requested(backend)), elsewhere=elsewhere)
