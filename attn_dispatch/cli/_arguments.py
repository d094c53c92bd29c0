"""Builds an op's arguments from NAME=VALUE words."""

import ast
import contextlib
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from torch import Tensor

from attn_dispatch._contract import checks
from attn_dispatch._contract.errors import InvalidInputError, describe
from attn_dispatch._contract.spec import OpSpec
from attn_dispatch.testing import Maker
from attn_dispatch.testing.cases import cases_of

DTYPES = {
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "fp32": torch.float32,
    "fp64": torch.float64,
}
_TENSOR_DTYPES = DTYPES | {"fp8": torch.float8_e4m3fn}

Op = Annotated[str, typer.Argument(metavar="OP", help="The op's name.")]
Words = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[NAME=VALUE]...",
        help="The op's arguments: tensors as shapes (q=2x8x4096x64) or as files saved by torch "
        "(block_mask=@mask.pt), the rest as values (window=3x3x5, order=raster, kv_lens=[9,70]). "
        "A shape may end in a dtype (k=2x8x4096x64:fp8). A missing key or value tensor is like the "
        "one before. Default: a small example.",
    ),
]
_HEAD_SIZE = 64
# Some things are spelt out for each head and each index, even where the tensors take no memory.
_MOST_HEADS = 2**16
_MOST_INDICES = 2**26
_TOO_LARGE = re.compile("overflow|memory|allocate|too large|too big|exceeds the limit", re.I)


@contextlib.contextmanager
def possible_sizes() -> Iterator[None]:
    """Reports it as the user's mistake when torch or Python cannot hold the sizes in use."""
    try:
        yield
    except (RuntimeError, TypeError, ValueError, OverflowError, MemoryError) as error:
        cause = describe(error).splitlines()[0]
        if isinstance(error, InvalidInputError) or not _TOO_LARGE.search(cause):
            raise
        raise InvalidInputError(f"these numbers imply an impossible size ({cause})") from None


def parse_dtype(name: str) -> torch.dtype:
    spellings = DTYPES | {str(dtype).removeprefix("torch."): dtype for dtype in DTYPES.values()}
    return spellings[checks.one_of("--dtype", name.lower(), tuple(spellings))]


def _value(text: str) -> Any:
    try:
        if re.fullmatch(r"\d+(x\d+)+", text):
            return tuple(map(int, text.split("x")))
        return ast.literal_eval(text.capitalize() if text in ("true", "false", "none") else text)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return text


def _load(name: str, path: Path) -> Tensor:
    try:
        tensor = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        came = f"names {path}, which cannot be read ({describe(error).splitlines()[0]})"
        raise checks.wrong(name, came, "a file written by torch.save") from None
    if not isinstance(tensor, Tensor):
        raise checks.wrong(name, f"names a file that holds a {type(tensor).__name__}", "one tensor")
    return tensor


def _tensor(name: str, role: str, text: str, dtype: torch.dtype) -> Any:
    if text.startswith("@"):
        return _load(name, Path(text[1:]))
    text, colon, suffix = text.partition(":")
    if colon:
        if suffix not in _TENSOR_DTYPES:
            raise checks.wrong(name, f"has the dtype {suffix!r}", " or ".join(_TENSOR_DTYPES))
        if role not in ("value", "bias"):
            expected = "none, which only queries, keys, values and biases take"
            raise checks.wrong(name, f"has the dtype {suffix!r}", expected)
        dtype = _TENSOR_DTYPES[suffix]
    value = _value(text)
    if role == "factor" and isinstance(value, list):
        return torch.tensor([checks.number(name, factor) for factor in value], dtype=torch.float32)
    if role in ("index", "factor") and "x" not in text:
        return value
    shape = value if isinstance(value, tuple | list) else (value,)
    if not all(checks.is_integer(size) and size >= 0 for size in shape):
        raise checks.wrong(
            name, f"is {checks.shown(text)}", "a shape such as 2x8x4096x64, or @FILE"
        )
    return _placeholder(name, shape, {"mask": torch.bool, "index": torch.int32}.get(role, dtype))


def _placeholder(name: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """A tensor that takes no memory: all True, or all 0."""
    came = f"would have shape {checks.shown(list(shape))}"
    if any(size > checks.LARGEST_INTEGER for size in shape):
        raise checks.wrong(name, came, f"axes of at most {checks.LARGEST_INTEGER}")
    most = _MOST_INDICES if dtype == torch.int32 else 2**60
    if math.prod(max(size, 1) for size in shape) > most:
        raise checks.wrong(name, came, f"at most {most} elements")
    if dtype.is_floating_point and len(shape) > 3 and shape[1] > _MOST_HEADS:
        raise checks.wrong(name, came, f"at most {_MOST_HEADS} heads, on the second axis")
    return torch.full((), dtype == torch.bool, dtype=dtype).expand(tuple(shape))


def _block_size(named: dict[str, Any]) -> int:
    return checks.integer("block_size", named.get("block_size", 64), 1)


def _implied_queries(named: dict[str, Any]) -> tuple[int, ...]:
    """The shape of `q` where a canvas, grid or block mask fixes the number of tokens."""
    if "canvas" in named:
        window = named.get("window")
        per_head = isinstance(window, list | tuple) and window and not checks.is_integer(window[0])
        text = named.get("text_len")
        tokens = math.prod(checks.sizes("canvas", named["canvas"], 3))
        tokens += checks.integer("text_len", text, 0) if isinstance(text, int) else 0
        return 1, len(named["window"]) if per_head else 1, tokens, _HEAD_SIZE
    if "grid" in named:
        tokens = checks.integer("num_global", named.get("num_global", 0), 0)
        return 1, 1, tokens + math.prod(checks.sizes("grid", named["grid"], 2)), _HEAD_SIZE
    if "block_mask" in named and named["block_mask"].ndim >= 2:
        batch, heads, blocks, _ = (1, 1, *named["block_mask"].shape)[-4:]
        return batch, heads, blocks * _block_size(named), _HEAD_SIZE
    return ()


def _implied_keys(name: str, before: Sequence[int], named: dict[str, Any]) -> Sequence[int]:
    """The shape of a key or value tensor that was left out, given that of the tensor before."""
    if name == "k_jk" and len(before) == named["q"].ndim == 5:
        return (*before[:2], before[3], *named["q"].shape[3:])
    if name == "k" and len(before) == 4 and "block_mask" in named and named["block_mask"].ndim > 1:
        rows, columns = named["block_mask"].shape[-2:]
        return (*before[:2], max(0, before[2] + (columns - rows) * _block_size(named)), before[3])
    return before


def build(spec: OpSpec[Any], words: Sequence[str] | None, dtype: torch.dtype) -> dict[str, Any]:
    roles = {arg.name: arg.role for arg in spec.tensors}
    named: dict[str, Any] = {}
    for word in words or ():
        name, equals, text = word.partition("=")
        if not equals or not text or name in named:
            raise InvalidInputError(f"{word!r}: expected NAME=VALUE, once for each name")
        named[name] = _tensor(name, roles[name], text, dtype) if name in roles else _value(text)
    first, *others = spec.names("value")
    if first not in named:
        if not (shape := _implied_queries(named)):
            return {**next(iter(cases_of(spec))).build(Maker(dtype, "cpu")), **named}
        named[first] = _placeholder(first, shape, dtype)
    for before, name in zip((first, *others), others, strict=False):
        like = named[before]
        if name not in named:
            named[name] = _placeholder(name, _implied_keys(name, like.shape, named), like.dtype)
    if "block_mask" in spec.parameters and "block_mask" not in named:
        size = _block_size(named)
        blocks = [-(-named[name].shape[2] // size) for name in "qk" if named[name].ndim > 2]
        named["block_mask"] = _placeholder("block_mask", (1, *blocks), torch.bool)
    return named
