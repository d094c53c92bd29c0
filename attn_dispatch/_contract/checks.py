"""Argument checks that several ops share."""

import contextlib
import difflib
import math
import numbers
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor

from attn_dispatch._contract.errors import InvalidInputError

LARGEST_INTEGER = 2**31 - 1
"""No kernel sees a larger integer option."""


def wrong(name: str, came: str, expected: str, fix: str = "") -> InvalidInputError:
    return InvalidInputError(f"`{name}` {came}; expected {expected}. {fix}".rstrip())


def shown(value: object) -> str:
    if isinstance(value, Tensor):
        return f"a tensor of shape {list(value.shape)}"
    text = repr(value)
    return text if len(text) <= 80 else text[:77] + "..."


def wrong_shape(name: str, tensor: Tensor, expected: str, fix: str = "") -> InvalidInputError:
    return wrong(name, f"has shape {list(tensor.shape)}", expected, fix)


def expect_rank(name: str, tensor: Tensor, axes: str, fix: str = "") -> None:
    if tensor.ndim != axes.count(",") + 1:
        raise wrong_shape(name, tensor, axes, fix)


def expect_shape(name: str, tensor: Tensor, axes: str, shape: Sequence[int], fix: str = "") -> None:
    if tuple(tensor.shape) != tuple(shape):
        raise wrong_shape(name, tensor, f"{axes} = {list(shape)}", fix)


def broadcasts(shape: Sequence[int], target: Sequence[int]) -> bool:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(size in (1, full) for size, full in pairs)


def is_integer(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def made_of(value: object, allowed: Callable[[object], bool]) -> bool:
    """Whether a value is allowed, or is nested lists and tuples of allowed ones."""
    if isinstance(value, list | tuple):
        return all(made_of(part, allowed) for part in value)
    return allowed(value)


def _bounded(name: str, value: Any, saturates: bool) -> int:
    if value > LARGEST_INTEGER and not saturates:
        raise wrong(name, f"has the value {shown(value)}", f"at most {LARGEST_INTEGER}")
    return min(int(value), LARGEST_INTEGER)


def integer(name: str, value: Any, least: int, *, saturates: bool = False) -> int:
    """`saturates` is for an option whose values past the size of the data all mean the same."""
    if not is_integer(value) or value < least:
        raise wrong(name, f"is {shown(value)}", f"an integer of at least {least}")
    return _bounded(name, value, saturates)


def sizes(name: str, value: Any, count: int, *, saturates: bool = False) -> tuple[int, ...]:
    if not (
        isinstance(value, tuple | list)
        and len(value) == count
        and all(is_integer(size) and size >= 1 for size in value)
    ):
        fix = "Pass `.tolist()`." if hasattr(value, "tolist") else ""
        raise wrong(name, f"is {shown(value)}", f"{count} positive integers", fix)
    return tuple(_bounded(name, size, saturates) for size in value)


def number(name: str, value: Any) -> float:
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        with contextlib.suppress(OverflowError):
            if math.isfinite(value):
                return float(value)
    raise wrong(name, f"is {shown(value)}", "a finite Python number")


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise wrong(name, f"is {shown(value)}", "True or False")
    return value


def one_of(name: str, value: object, choices: Sequence[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise wrong(name, f"is {shown(value)}", " or ".join(map(repr, choices)))
    return value


def resolve_scale(scale: object, q: Tensor) -> float:
    if q.shape[-1] == 0:
        raise wrong_shape("q", q, "a head size of at least 1")
    return float(q.shape[-1] ** -0.5) if scale is None else number("scale", scale)


def resolve_softcap(softcap: object) -> float | None:
    if softcap is None:
        return None
    if (cap := number("softcap", softcap)) <= 0:
        raise wrong("softcap", f"is {cap}", "a positive number", "None turns it off.")
    return cap


def check_qkv(
    q: Tensor, k: Tensor, v: Tensor, *, paged: bool = False, any_value_size: bool = False
) -> None:
    """Shapes `[B,H,Sq,D]` and `[B,Hkv,Skv,D]`, with Hkv dividing H."""
    transpose = "A [B,S,H,D] tensor needs `.transpose(1, 2)`, which copies nothing."
    axes = "[pages,Hkv,page_size,D]" if paged else "[B,Hkv,Skv,D]"
    expect_rank("q", q, "[B,H,Sq,D]", transpose)
    expect_rank("k", k, axes, transpose)
    rows = k.shape[0] if paged else q.shape[0]
    expect_shape("k", k, axes, (rows, k.shape[1], k.shape[2], q.shape[3]), "B and D follow `q`.")
    if not any_value_size:
        expect_shape("v", v, "that of `k`", k.shape)
    elif v.shape[:-1] != k.shape[:-1] or (k.shape[3] and not v.shape[3]):
        expected = f"that of `k` = {list(k.shape)}, or that with another head size of at least 1"
        raise wrong_shape("v", v, expected)
    heads, kv_heads = q.shape[1], k.shape[1]
    if heads and (kv_heads == 0 or heads % kv_heads):
        raise wrong("k", f"has {kv_heads} heads", f"a divisor of the {heads} of `q`", transpose)


def check_self_attention(q: Tensor, k: Tensor, v: Tensor) -> None:
    check_qkv(q, k, v)
    if k.shape[2] != q.shape[2]:
        raise wrong("k", f"has {k.shape[2]} tokens", f"the {q.shape[2]} of `q`")


def check_range(name: str, values: Tensor, most: int, meaning: str) -> None:
    values = values.long()
    outside = values[(values < 0) | (values > most)]
    if outside.numel():
        raise wrong(name, f"holds {int(outside[0])}", f"values from 0 to {most}, {meaning}")


def suggestion(name: object, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(str(name), list(known), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""
