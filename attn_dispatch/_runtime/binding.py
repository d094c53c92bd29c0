"""Turns the arguments of a call into a validated `Problem`."""

import numbers
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from attn_dispatch._contract import checks
from attn_dispatch._contract.device import Device
from attn_dispatch._contract.errors import InvalidInputError
from attn_dispatch._contract.kernel import Problem
from attn_dispatch._contract.spec import OpSpec, TensorArg
from attn_dispatch._contract.tensors import FLOAT_DTYPES, with_rank
from attn_dispatch._select import registry

F = TypeVar("F", bound=Callable[..., Any])

_INDEX_DTYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)

# Other libraries' names: ours, and what differs.
_FOREIGN_NAMES = {
    "atten_mask": (
        "mask",
        " with True = attend; torch_npu's has True = drop, so pass `~atten_mask`",
    ),
    "attn_mask": ("mask", " with True = attend (FloydNet's has True = drop), or a float `bias`"),
    "attention_mask": ("mask", " with True = attend"),
    "attn_bias": ("bias", ""),
    "scale_value": ("scale", ", whose default is D ** -0.5"),
    "softmax_scale": ("scale", ""),
    "sm_scale": ("scale", ""),
    "softmax_cap": ("softcap", ""),
    "dropout": ("dropout_p", ""),
    "is_causal": ("causal", ""),
    "block_map": ("block_mask", " with True = attend"),
    "variable_block_sizes": ("kv_block_sizes", ""),
    "window_size": ("window", ""),
    "text_length": ("text_len", ""),
    "cache_seqlens": ("kv_lens", ""),
    "block_table": ("page_table", ""),
}


def constant_to_dynamo(function: F) -> F:
    """As `torch.compiler.assume_constant_result`, which would import Dynamo and with it Triton."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def result_flags(spec: OpSpec[Any]) -> tuple[str, ...]:
    return ("return_lse", "return_stats") if spec.row_max else ("return_lse",)


def _unknown_option(spec: OpSpec[Any], name: str) -> InvalidInputError:
    known = [*spec.parameters, *result_flags(spec)]
    ours, remark = _FOREIGN_NAMES.get(name, ("", ""))
    fix = f"{checks.suggestion(name, known)} It takes {', '.join(known)}."
    if ours in known:
        fix = f" Here it is `{ours}`{remark}."
    elif ours == "mask":
        fix += " It has no token `mask`; all our masks have True = attend."
    return InvalidInputError(f"{spec.name}: unknown option `{name}`.{fix}")


def bind(spec: OpSpec[Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments by name, in the order in which they were given."""
    if len(args) > len(spec.positional):
        raise InvalidInputError(
            f"{spec.name}: got {len(args)} positional arguments; expected "
            f"{', '.join(spec.positional)}. Pass options by name."
        )
    named = dict(zip(spec.positional, args, strict=False))
    for name, value in kwargs.items():
        if name in named:
            raise InvalidInputError(f"{spec.name}: `{name}` was given by position and by name.")
        if name not in spec.parameters and name not in result_flags(spec):
            raise _unknown_option(spec, name)
        named[name] = value
    missing = [n for n, p in spec.parameters.items() if p.default is p.empty and n not in named]
    if missing:
        listed = ", ".join(f"`{name}`" for name in missing)
        raise InvalidInputError(f"{spec.name}: {listed} must be given; there is no default.")
    return named


def _made_of(value: object, allowed: Callable[[object], bool]) -> bool:
    if isinstance(value, list | tuple):
        return all(_made_of(part, allowed) for part in value)
    return allowed(value)


def _is_plain(value: object) -> bool:
    return value is None or isinstance(value, str | numbers.Real)


def host_indices(name: str, value: Any) -> Tensor:
    try:
        if _made_of(value, checks.is_integer):
            return torch.tensor(value, dtype=torch.int64, device="cpu")
    except (ValueError, TypeError, RuntimeError):
        pass
    expected = "an integer tensor, an int or a rectangular list of ints"
    raise checks.wrong(name, f"is {checks.shown(value)}", expected)


def _check_dtype(arg: TensorArg, tensor: Tensor, first_name: str, first: Tensor) -> None:
    came = f"has dtype {tensor.dtype}"
    if arg.role == "mask" and tensor.dtype != torch.bool:
        fix = "Use `.bool()` for 0 and 1; an additive mask is a bias."
        raise checks.wrong(arg.name, came, "torch.bool, with True = attend", fix)
    if arg.role == "index" and tensor.dtype not in _INDEX_DTYPES:
        raise checks.wrong(arg.name, came, "an integer dtype", "Use `.int()`.")
    if arg.role in ("value", "bias") and tensor.dtype not in FLOAT_DTYPES:
        raise checks.wrong(arg.name, came, "float16, bfloat16, float32 or float64")
    if arg.role == "value" and tensor.dtype != first.dtype:
        expected = f"{first.dtype}, as `{first_name}` has"
        raise checks.wrong(arg.name, came, expected, "Cast it, or use autocast.")


def meta_like(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _meta_twin(arg: TensorArg, value: Any, first_name: str, first: Tensor) -> Tensor:
    """A data-free stand-in for the tensor that the kernel will get."""
    if arg.role == "index" and not isinstance(value, Tensor):
        return torch.empty(host_indices(arg.name, value).shape, dtype=torch.int32, device="meta")
    if not isinstance(value, Tensor):
        raise checks.wrong(arg.name, f"is of type {type(value).__name__}", "a tensor")
    if value.layout != torch.strided or value.is_nested:
        raise checks.wrong(arg.name, "is sparse or nested", "an ordinary dense tensor")
    _check_dtype(arg, value, first_name, first)
    if value.device != first.device and not (arg.role == "index" and value.device.type == "cpu"):
        expected = f"{first.device}, where `{first_name}` is"
        raise checks.wrong(arg.name, f"is on {value.device}", expected, "Move it with `.to()`.")
    twin = meta_like(value)
    if arg.role != "index":
        return twin
    return kernel_indices(twin if value.device == first.device else twin.contiguous(), twin.device)


def kernel_indices(indices: Tensor, device: torch.device) -> Tensor:
    """Indices as kernels take them: on the device, int32 or int64."""
    if indices.device != device:
        # Pinned memory is copied later, by when the caller may have overwritten it.
        indices = indices.contiguous().to(device, non_blocking=not indices.is_pinned())
    return indices if indices.dtype in _INDEX_DTYPES[:2] else indices.int()


def _normalized(spec: OpSpec[Any], named: Mapping[str, Any]) -> Any:
    given = {name: value for name, value in named.items() if name in spec.parameters}
    first_name = spec.tensors[0].name
    for arg in spec.tensors:
        parameter = spec.parameters.get(arg.name)
        if parameter and (parameter.default is not None or given.get(arg.name) is not None):
            given[arg.name] = _meta_twin(arg, named[arg.name], first_name, named[first_name])
    args = spec.normalize(**given)
    # Options are kept in the plan, so one that can change behind its `repr` would go stale.
    for name in given.keys() - {arg.name for arg in spec.tensors}:
        if not _made_of(given[name], _is_plain):
            expected = "plain data: a number, string or None, or a list of them"
            raise checks.wrong(name, f"is {checks.shown(given[name])}", expected)
    changes = {}
    for arg in spec.tensors:
        if arg.role == "seed" and args.dropout_p:
            changes[arg.name] = torch.empty(1, dtype=torch.int64, device="meta")
        elif (tensor := getattr(args, arg.name)) is not None:
            changes[arg.name] = with_rank(tensor, arg.ndim)
    return args._replace(**changes)


def _options_in_use(spec: OpSpec[Any], named: Mapping[str, Any], args: Any) -> frozenset[str]:
    flags = {name for name in result_flags(spec) if checks.flag(name, named.get(name, False))}
    if len(flags) > 1:
        fix = "lse = row_max + log(row_sum)."
        raise checks.wrong("return_stats", "came with `return_lse`", "one of the two", fix)
    for name, parameter in spec.parameters.items():
        value = getattr(args, name, named.get(name, parameter.default))
        optional = parameter.default is not parameter.empty and name != "scale"
        if optional and (isinstance(value, Tensor) or value != parameter.default):
            flags.add(name)
    return frozenset(flags)


def describe_call(
    spec: OpSpec[Any],
    named: Mapping[str, Any],
    gradients: Collection[str],
    deterministic: bool,
    device: Device | None = None,
) -> Problem:
    """Validate the call. `device` stands in for that of the tensors."""
    try:
        args = _normalized(spec, named)
        options = _options_in_use(spec, named, args)
    except InvalidInputError as error:
        raise InvalidInputError(f"{spec.name}: {error}") from None
    return Problem(
        op=spec.name,
        device=device or registry.device_record(named[spec.tensors[0].name].device),
        dtype=args[0].dtype,
        head_size=args[0].shape[-1],
        args=args,
        options=options,
        gradients=frozenset(gradients),
        deterministic=deterministic,
    )


def wanted_gradients(names: Sequence[str], named: Mapping[str, Any]) -> tuple[str, ...]:
    if not torch.is_grad_enabled():
        return ()
    return tuple([n for n in names if isinstance(named.get(n), Tensor) and named[n].requires_grad])


@constant_to_dynamo
def _has_autocast(device_type: str) -> bool:
    return torch.amp.is_autocast_available(device_type)


def autocast_dtype(tensor: object) -> torch.dtype | None:
    """What autocast casts to on the tensor's device, if it is on."""
    if not isinstance(tensor, Tensor) or not _has_autocast(tensor.device.type):
        return None
    on = torch.is_autocast_enabled(tensor.device.type)
    return torch.get_autocast_dtype(tensor.device.type) if on else None


def autocast(values: Sequence[str], named: Mapping[str, Any]) -> dict[str, Any]:
    """Cast the named value tensors as autocast casts those of SDPA: fp64 stays."""
    cast = dict(named)
    dtype = autocast_dtype(named.get(values[0]))
    for name in values:
        tensor = named.get(name)
        if dtype is not None and isinstance(tensor, Tensor) and tensor.dtype in FLOAT_DTYPES[:3]:
            cast[name] = tensor.to(dtype)
    return cast
