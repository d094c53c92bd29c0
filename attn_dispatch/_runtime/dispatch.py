"""`call`, `backward` and `explain`."""

import operator
from collections.abc import Hashable, Mapping
from typing import Any, Literal, overload

import torch
from torch import Tensor
from torch.autograd import forward_ad

from attn_dispatch._contract import checks
from attn_dispatch._contract.device import KNOWN_DEVICES, Device
from attn_dispatch._contract.errors import InvalidInputError
from attn_dispatch._runtime import autocast, binding, sharded, traced
from attn_dispatch._runtime.autograd import attend, outputs
from attn_dispatch._runtime.cache import Shortcuts
from attn_dispatch._runtime.memory import holds_its_values
from attn_dispatch._runtime.plan import Plan
from attn_dispatch._runtime.planning import find_plan
from attn_dispatch._runtime.sharded import any_dtensor
from attn_dispatch._runtime.torch_private import (
    deterministic,
    forward_level,
    transforming,
    under_dispatch_mode,
)
from attn_dispatch._runtime.tuning.session import tuned
from attn_dispatch._runtime.validation import describe_call
from attn_dispatch._select import override, registry, selector
from attn_dispatch._select.choice import Choice
from attn_dispatch._select.override import BackendNames, requested

_SCALARS = {bool, int, float, str}
_grad_enabled = torch.is_grad_enabled
_compiling = torch.compiler.is_dynamo_compiling

shortcuts: Shortcuts[tuple[Plan, bool]] = Shortcuts()
"""Each is a plan, and whether autocast is on."""
_recent = shortcuts.recent.get


@overload
def call(
    op: str,
    /,
    *args: Any,
    return_lse: Literal[False] = False,
    return_stats: Literal[False] = False,
    backend: BackendNames | None = None,
    **kwargs: Any,
) -> Tensor: ...
@overload
def call(
    op: str,
    /,
    *args: Any,
    return_lse: Literal[True],
    return_stats: Literal[False] = False,
    backend: BackendNames | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor]: ...
@overload
def call(
    op: str,
    /,
    *args: Any,
    return_lse: Literal[False] = False,
    return_stats: Literal[True],
    backend: BackendNames | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor, Tensor]: ...
@overload
def call(
    op: str,
    /,
    *args: Any,
    return_lse: bool = False,
    return_stats: bool = False,
    backend: BackendNames | None = None,
    **kwargs: Any,
) -> Tensor | tuple[Tensor, ...]: ...
def call(
    op: str, /, *args: Any, backend: BackendNames | None = None, **kwargs: Any
) -> Tensor | tuple[Tensor, ...]:
    """Run the op named `op` on the best kernel that the tensors' device has.

    The other arguments are those of the op's own function, such as `attn_dispatch.floyd`.
    `backend` is a name or an ordered list; nothing outside it is used.

    Returns:
        The output; `(out, lse)` under `return_lse`; `(out, row_max, row_sum)` under `return_stats`.

    Raises:
        InvalidInputError: the call is wrong on every backend.
        NoBackendError: no allowed backend can serve it.
    """
    if _compiling():
        if any_dtensor((*args, *kwargs.values())):
            return sharded.call(op, args, kwargs, backend)
        return traced.call(op, args, kwargs, backend)
    # Modes and transforms expect to see every torch op, which a kernel called directly is not.
    if under_dispatch_mode() or transforming() or forward_level() >= 0 or type(op) is not str:
        return _new_call(None, op, args, kwargs, backend)
    values = (*args, *kwargs.values())
    rough: list[Any] = [op, requested(backend), _grad_enabled(), deterministic(), *kwargs]
    tensors = []
    for value in values:
        if value is None:
            rough.append(None)
        elif isinstance(value, Tensor):
            tensors.append(value)
            rough.append(value.numel())
        elif type(value) in _SCALARS:
            rough.append((type(value), value))  # 1, 1.0 and True are equal, but not all valid.
        else:
            rough.append(repr(value))
    key = tuple(rough)
    for fits, (plan, under_autocast) in _recent(key) or shortcuts.get(key) or ():
        if fits(*tensors) and not (under_autocast and plan.needs_cast()):
            return _run(plan, values)
    return _new_call(key, op, args, kwargs, backend)


def _run(plan: Plan, values: tuple[Any, ...]) -> Any:
    args = plan.args(values)
    if plan.problem.gradients:
        return attend((plan, args), *plan.tensors_of(args))
    result = plan.forward(args)
    return outputs(plan, result) if plan.returns_more else result[0]


def _new_call(
    key: Hashable | None, op: str, args: tuple[Any, ...], kwargs: Mapping[str, Any], backend: Any
) -> Any:
    tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
    _refuse_transforms(tensors)
    if any_dtensor(tensors):
        return sharded.call(op, args, kwargs, backend)
    if key is None or torch.jit.is_tracing() or any(map(_needs_dispatcher, tensors)):
        return traced.call(op, args, kwargs, backend)
    prepared = spec, named, _ = binding.prepare(op, args, kwargs)
    values = tuple(named.values())
    with registry.lock:
        plan = find_plan(prepared, override.conditions(backend))
        # Lists of lengths change with every call, and would flood the cache.
        lengths = [a.name for a in spec.tensors if a.role == "index" and not a.stays_on_host]
        listed = any(isinstance(named.get(name), list | tuple) for name in lengths)
        as_given = all(map(operator.is_, values, (*args, *kwargs.values())))
        if as_given and not (listed or plan.measuring):
            under_autocast = autocast.target_dtype(named[spec.tensors[0].name]) is not None
            shortcuts.add(key, tensors, (plan, under_autocast))
    return _run(tuned(plan, prepared) if plan.measuring else plan, values)


def _needs_dispatcher(tensor: Tensor) -> bool:
    """Whether torch must resolve it first. Validation refuses sparse and nested tensors."""
    return not (holds_its_values(tensor) or tensor.layout != torch.strided or tensor.is_nested)


def _refuse_transforms(tensors: list[Tensor]) -> None:
    if transforming() or (
        forward_level() >= 0
        and any(forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors)
    ):
        raise NotImplementedError(traced.NO_TRANSFORMS)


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
    The result has one gradient for each query, key and value tensor, in the op's order, and then
    one for each bias that was given, `sinks` included. That of an fp8 cache is None. A call with
    dropout is refused, since only autograd keeps its pattern.
    """
    for name, tensor in (
        ("grad_out", grad_out),
        ("out", out),
        ("lse", lse),
        ("grad_lse", grad_lse),
    ):
        if not isinstance(tensor, Tensor) and (tensor is not None or name != "grad_lse"):
            raise checks.wrong(name, f"is of type {type(tensor).__name__}", "a tensor")
    if any_dtensor((grad_out, out, lse, grad_lse, *args, *kwargs.values())):
        raise NotImplementedError("`backward` takes no DTensors. Use `call` and autograd.")
    if kwargs.get("dropout_p"):
        fix = "Only autograd keeps the forward's dropout pattern."
        raise checks.wrong("dropout_p", f"is {kwargs['dropout_p']}", "0 in `backward`", fix)
    options = {n: v for n, v in kwargs.items() if n not in ("return_lse", "return_stats")}
    return traced.backward(op, args, options, backend, (out, lse, grad_out, grad_lse))


def explain(
    op: str,
    /,
    *args: Any,
    backend: BackendNames | None = None,
    device: Device | str | None = None,
    **kwargs: Any,
) -> Choice:
    """What `call` would choose for these arguments, and why. No kernel runs.

    The choice does not depend on the values of lengths and other indices, so only `call` checks
    their range.

    `device`, a record or a name such as "a100", stands in for the device of the tensors, which
    may then be meta tensors. For a device that this machine lacks, every backend's software is
    taken to be installed.
    """
    if any_dtensor((*args, *kwargs.values())):
        raise NotImplementedError(
            "`explain` takes no DTensors, since each rank chooses for its own part of the work. "
            "Pass tensors of that part's shapes."
        )
    if isinstance(device, str):
        device = KNOWN_DEVICES[checks.one_of("device", device.lower(), tuple(KNOWN_DEVICES))]
    elif device is not None and not isinstance(device, Device):
        raise InvalidInputError(f"`device` is {device!r}; expected a Device record or a name.")
    conditions = override.conditions(backend)
    problem = describe_call(binding.prepare(op, args, kwargs), conditions.deterministic, device)
    elsewhere = device is not None and device not in registry.devices_of(device.type)
    return selector.choose(problem, conditions, elsewhere=elsewhere)
