"""Validates a call, and describes it as a `Problem`."""

import numbers
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from attn_dispatch._contract import checks
from attn_dispatch._contract.device import Device
from attn_dispatch._contract.errors import InvalidInputError
from attn_dispatch._contract.kernel import Problem
from attn_dispatch._contract.spec import OpSpec, TensorArg
from attn_dispatch._contract.tensors import FLOAT_DTYPES, is_quantized, meta_like, with_rank
from attn_dispatch._runtime import indices
from attn_dispatch._runtime.binding import Call, bind
from attn_dispatch._select import registry


def _is_plain(value: object) -> bool:
    return value is None or isinstance(value, str | numbers.Real)


def _check_dtype(arg: TensorArg, tensor: Tensor, first_name: str, first: Tensor) -> None:
    came = f"has dtype {tensor.dtype}"
    if arg.role == "mask" and tensor.dtype != torch.bool:
        fix = "Use `.bool()` for 0 and 1; an additive mask is a bias."
        raise checks.wrong(arg.name, came, "torch.bool, with True = attend", fix)
    if arg.role == "index" and tensor.dtype not in indices.DTYPES:
        raise checks.wrong(arg.name, came, "an integer dtype", "Use `.int()`.")
    if tensor.dtype in arg.quantized:
        return
    if arg.quantized and tensor.dtype not in FLOAT_DTYPES:
        others = " or ".join(map(str, arg.quantized))
        raise checks.wrong(arg.name, came, f"{first.dtype}, as `{first_name}` has, or {others}")
    if arg.role in ("value", "bias", "factor") and tensor.dtype not in FLOAT_DTYPES:
        raise checks.wrong(arg.name, came, "float16, bfloat16, float32 or float64")
    if arg.role == "value" and tensor.dtype != first.dtype:
        expected = f"{first.dtype}, as `{first_name}` has"
        raise checks.wrong(arg.name, came, expected, "Cast it, or use autocast.")


def _meta_twin(arg: TensorArg, value: Any, first_name: str, first: Tensor) -> Any:
    """A data-free stand-in for the tensor that the kernel will get."""
    if arg.role == "factor" and not isinstance(value, Tensor):
        if not isinstance(value, numbers.Real):
            raise checks.wrong(arg.name, f"is {checks.shown(value)}", "a number or a tensor")
        return checks.number(arg.name, value)
    if arg.role == "index" and not isinstance(value, Tensor):
        return torch.empty_like(
            indices.from_literal(arg.name, value), dtype=torch.int32, device="meta"
        )
    if not isinstance(value, Tensor):
        raise checks.wrong(arg.name, f"is of type {type(value).__name__}", "a tensor")
    if value.layout != torch.strided or value.is_nested:
        raise checks.wrong(arg.name, "is sparse or nested", "an ordinary dense tensor")
    _check_dtype(arg, value, first_name, first)
    if value.device != first.device and not (arg.role == "index" and value.device.type == "cpu"):
        expected = f"{first.device}, where `{first_name}` is"
        raise checks.wrong(arg.name, f"is on {value.device}", expected, "Move it with `.to()`.")
    twin = meta_like(value)
    if arg.role == "factor":
        return twin.float().contiguous()
    if arg.role != "index":
        return twin
    return indices.widened(twin if value.device == first.device else twin.contiguous())


def _normalized(spec: OpSpec[Any], named: Mapping[str, Any]) -> Any:
    given = {name: value for name, value in named.items() if name in spec.parameters}
    first_name = spec.tensors[0].name
    for arg in spec.tensors:
        parameter = spec.parameters.get(arg.name)
        if parameter and (parameter.default is not None or given.get(arg.name) is not None):
            given[arg.name] = _meta_twin(arg, named[arg.name], first_name, named[first_name])
    args = spec.normalize(**given)
    if misfit := spec.misfit(type(args)):
        raise InvalidInputError(misfit)
    # Options are kept in the plan, so one that can change behind its `repr` would go stale.
    for name in given.keys() - {arg.name for arg in spec.tensors}:
        if not checks.made_of(given[name], _is_plain):
            expected = "plain data: a number, string or None, or a list of them"
            raise checks.wrong(name, f"is {checks.shown(given[name])}", expected)
    changes = {}
    for arg in spec.tensors:
        if arg.role == "seed" and args.dropout_p:
            changes[arg.name] = torch.empty(1, dtype=torch.int64, device="meta")
        elif isinstance(tensor := getattr(args, arg.name), Tensor):
            changes[arg.name] = with_rank(tensor, arg.ndim)
    return args._replace(**changes)


def _options_in_use(spec: OpSpec[Any], named: Mapping[str, Any], args: Any) -> frozenset[str]:
    flags = {name for name in spec.result_flags if checks.flag(name, named.get(name, False))}
    if len(flags) > 1:
        fix = "lse = row_max + log(row_sum)."
        raise checks.wrong("return_stats", "came with `return_lse`", "one of the two", fix)
    for name, parameter in spec.parameters.items():
        if spec.requires(name) or name == "scale" or name in spec.permissions:
            continue
        # `normalize` may rewrite a default, or bring another value back to the default.
        given = named.get(name, parameter.default)
        values = given, getattr(args, name, given)
        if all(isinstance(value, Tensor) or value != parameter.default for value in values):
            flags.add(name)
    return frozenset(flags.union(name for name, holds in spec.traits.items() if holds(args)))


def _check_gradients(call: Call) -> None:
    for name in call.gradients:
        if name in call.spec.names("factor") or is_quantized(call.named[name]):
            fix = "Pass it with `.detach()`, or call under `torch.no_grad()`."
            expected = "none, since quantised tensors and their scales have no gradient"
            raise checks.wrong(name, "requires a gradient", expected, fix)


def describe_call(call: Call, deterministic: bool = False, device: Device | None = None) -> Problem:
    """Validate the call. `device` stands in for that of the tensors."""
    spec, named = call.spec, bind(call.spec, (), call.named)
    try:
        with torch.inference_mode(False):  # The problem's tensors outlive the caller's mode.
            args = _normalized(spec, named)
        permissions = frozenset(name for name in spec.permissions if getattr(args, name))
        if call.gradients:
            args = args._replace(**dict.fromkeys(spec.permissions, False))
        options = _options_in_use(spec, named, args)
        _check_gradients(call)
    except InvalidInputError as error:
        raise InvalidInputError(f"{spec.name}: {error}") from None
    return Problem(
        op=spec.name,
        device=device or registry.device_record(named[spec.tensors[0].name].device),
        dtype=args[0].dtype,
        head_size=args[0].shape[-1],
        args=args,
        options=options,
        gradients=frozenset(call.gradients),
        deterministic=deterministic,
        permissions=permissions,
    )
