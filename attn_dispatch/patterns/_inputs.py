"""Checks of the arguments that no op checks for us, and the arithmetic that all functions use."""

import contextlib
import numbers
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

import attn_dispatch as ad
from attn_dispatch.plugin import accumulation_dtype, device_constant

LARGEST_INTEGER = 2**31 - 1
FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def wrong(name: str, came: str, expected: str) -> ad.InvalidInputError:
    return ad.InvalidInputError(f"`{name}` {came}; expected {expected}.")


def is_integer(value: object) -> bool:
    return isinstance(value, (numbers.Integral, torch.SymInt)) and not isinstance(value, bool)


def is_number(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def check_count(name: str, value: Any) -> None:
    if not is_integer(value) or value < 1:
        raise wrong(name, f"is {value!r}", "an integer of at least 1")


def check_share(name: str, value: Any) -> None:
    if not is_number(value) or not 0 < value <= 1:
        raise wrong(name, f"is {value!r}", "a number above 0 and at most 1")


def check_queries_and_keys(q: Tensor, k: Tensor) -> None:
    for name, tensor in (("q", q), ("k", k)):
        if not isinstance(tensor, Tensor):
            raise wrong(name, f"is of type {type(tensor).__name__}", "a tensor")
        if tensor.layout != torch.strided or tensor.is_nested:
            raise wrong(name, "is sparse or nested", "an ordinary dense tensor")
        if hasattr(tensor, "device_mesh"):
            raise wrong(name, "is a DTensor", "a plain tensor, such as a rank's own heads")
        if tensor.ndim != 4 or tensor.shape[3] == 0:
            raise wrong(name, f"has shape {list(tensor.shape)}", "[B,H,S,D], with D at least 1")
        if tensor.dtype not in FLOATS:
            raise wrong(name, f"has dtype {tensor.dtype}", "float16, bfloat16, float32 or float64")
    if k.device != q.device:
        raise wrong("k", f"is on {k.device}", f"{q.device}, where `q` is")
    if k.shape[0] != q.shape[0] or k.shape[3] != q.shape[3]:
        raise wrong("k", f"has shape {list(k.shape)}", f"the B and D of `q`, {list(q.shape)}")
    if q.shape[1] and (k.shape[1] == 0 or q.shape[1] % k.shape[1]):
        expected = f"a divisor of the {q.shape[1]} of `q`. [B,S,H,D] needs `.transpose(1, 2)`"
        raise wrong("k", f"has {k.shape[1]} heads", expected)


def lengths_on(device: torch.device, name: str, value: Any, most: int, least: int = 0) -> Tensor:
    """Lengths as the ops take them: validated if they are on the host, and never with a sync."""
    literal = not isinstance(value, Tensor)
    traced = torch.compiler.is_compiling()  # A graph keeps a list as a constant on the device.
    try:
        lengths = torch.tensor(value, device=device if traced else "cpu") if literal else value
    except (TypeError, ValueError, RuntimeError, OverflowError):
        raise wrong(name, f"is {value!r:.80}", "an integer tensor or a list of ints") from None
    if lengths.dtype not in _INTEGERS and lengths.numel():
        raise wrong(name, f"has dtype {lengths.dtype}", "integers")
    if lengths.device.type != "cpu":
        if lengths.device != device:
            raise wrong(name, f"is on {lengths.device}", f"{device}, where `q` is")
        return lengths.long()
    if traced or type(lengths) is not Tensor:
        return lengths.to(device, torch.int64)
    if not literal and device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        came = "is a CPU tensor, whose changes a CUDA graph would not see"
        raise wrong(name, came, f"one on {device}, or a list")
    values = lengths.flatten().tolist()
    if outside := [length for length in values if not least <= length <= most]:
        raise wrong(name, f"holds {outside[0]}", f"values from {least} to {most}")
    return device_constant(values, device).view(lengths.shape).long()


def described(op: str, q: Tensor, k: Tensor, options: Mapping[str, Any]) -> Any:
    """The op's Args for a call with these options, which the op validates. They hold no data."""
    check_queries_and_keys(q, k)
    k = k.detach()
    return ad.explain(op, q.detach(), k, k, **options).problem.args


def score_dtype(q: Tensor, k: Tensor, scale: float) -> torch.dtype:
    """At least fp32; fp64 for a scale at which fp32 scores would all overflow, or all vanish."""
    if scale and not 2.0**-64 <= abs(scale) <= 2.0**64:
        return torch.float64
    return accumulation_dtype(torch.promote_types(q.dtype, k.dtype))


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
        return torch.autocast(device.type, enabled=False)
    return contextlib.nullcontext()


def most_scores(device: torch.device) -> int:
    """How many scores to hold at once."""
    return 1 << (22 if device.type == "cpu" else 26)
