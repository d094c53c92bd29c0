"""Reads, validates and writes the fields of a schedule."""

import contextlib
import itertools
import json
import math
import numbers
import os
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from attn_dispatch import InvalidInputError
from attn_dispatch.compat.diffusers._windows import Triple, as_triple, is_count, spelt, tile_counts
from attn_dispatch.plugin import replacing

VERSION = 1
FASTVIDEO_TILE = (6, 8, 8)
_LONGEST_SIDE = 2**16
_FASTVIDEO_CANVASES = ((30, 48, 80), (36, 48, 48), (18, 48, 80))
_FASTVIDEO_KEY = re.compile(r"(\d{1,9})_(\d{1,9})_(\d{1,9})")

File = str | os.PathLike[str]


def _wrong(name: str, value: Any, expected: str) -> InvalidInputError:
    return InvalidInputError(f"`{name}` is {value!r:.60}; expected {expected}.")


def _grid(name: str, value: Any, shape: tuple[int, ...], entry: Callable[[str, Any], Any]) -> Any:
    if not shape:
        return entry(name, value)
    if not isinstance(value, list | tuple) or len(value) != shape[0]:
        raise _wrong(name, value, f"a list of {shape[0]}")
    return tuple([_grid(f"{name}[{n}]", part, shape[1:], entry) for n, part in enumerate(value)])


def _number(name: str, value: Any) -> float:
    with contextlib.suppress(OverflowError):
        if isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value):
            return float(value)
    raise _wrong(name, value, "a finite number")


def _share(name: str, value: Any) -> float:
    if not 0 <= _number(name, value) <= 1:
        raise _wrong(name, value, "a number from 0 to 1")
    return float(value)


def _text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise _wrong(name, value, "a string")
    return value


def _shape(windows: Any) -> tuple[int, ...]:
    shape, part = [], windows
    for _ in range(3):
        if not isinstance(part, list | tuple) or not part:
            raise _wrong("windows", windows, "a window for each step, layer and head")
        shape.append(len(part))
        part = part[0]
    return tuple(shape)


def _check_steps(timesteps: tuple[float, ...] | None, components: tuple[str, ...] | None) -> None:
    """That a call can reach each step."""
    if timesteps is None:
        if len(set(components or ())) > 1:
            raise _wrong("timesteps", None, "one for each step, as there are several `components`")
    elif len(set(itertools.zip_longest(timesteps, components or ()))) < len(timesteps):
        raise _wrong("timesteps", timesteps, "each only once")


def validated(given: Mapping[str, Any]) -> dict[str, Any]:
    canvas, tile = (as_triple(name, given.get(name)) for name in ("canvas", "tile"))
    if max(canvas) > _LONGEST_SIDE:
        raise _wrong("canvas", canvas, f"sides of at most {_LONGEST_SIDE} tokens")
    counts, shape = tile_counts(canvas, tile), _shape(given.get("windows"))
    shared: dict[Triple, Triple] = {}

    def window(name: str, value: Any) -> Triple:
        sides = as_triple(name, value)
        if sides not in shared:
            if any(
                n > count or (n < count and n % 2 == 0)
                for n, count in zip(sides, counts, strict=True)
            ):
                raise _wrong(name, value, f"odd sizes within the {spelt(counts)} tiles, or all")
            shared[sides] = sides
        return shared[sides]

    if not is_count(others := given.get("other_tokens", 0), 0):
        raise _wrong("other_tokens", others, "a count")
    optional: dict[str, Any] = {
        "model": ((), _text),
        "timesteps": (shape[:1], _number),
        "components": (shape[:1], _text),
        "recalls": (shape, _share),
        "attention_share": ((), _share),
    }
    fields = {
        n: _grid(n, given[n], *form) for n, form in optional.items() if given.get(n) is not None
    }
    known = ("canvas", "tile", "other_tokens", "windows", *optional)
    if unknown := [name for name in given if name not in known]:
        raise InvalidInputError(f"the field {unknown[0]!r:.40} is not one of {', '.join(known)}.")
    _check_steps(fields.get("timesteps"), fields.get("components"))
    windows = _grid("windows", given["windows"], shape, window)
    return {**fields, "canvas": canvas, "tile": tile, "other_tokens": others, "windows": windows}


@contextlib.contextmanager
def _opened(path: File) -> Iterator[dict[str, Any]]:
    try:
        content = json.loads(Path(path).read_bytes())
        if not isinstance(content, dict):
            raise InvalidInputError("expected a JSON object.")
        yield content
    except (OSError, ValueError, RecursionError) as error:
        raise InvalidInputError(f"cannot read the schedule {path}: {error}") from None


def read(path: File) -> dict[str, Any]:
    with _opened(path) as content:
        if _FASTVIDEO_KEY.fullmatch(next(iter(content), "")):
            return _from_fastvideo(content, None, FASTVIDEO_TILE, None)
        version = content.pop("version", None)
        if not is_count(version, VERSION):
            raise _wrong("version", version, f"{VERSION}, as `Schedule.save` writes it")
        if version > VERSION:
            raise _wrong("version", version, f"{VERSION}. This file needs a later attn-dispatch")
        return validated(content)


def read_fastvideo(path: File, canvas: Any, tile: Any, timesteps: Any) -> dict[str, Any]:
    with _opened(path) as content:
        return _from_fastvideo(content, canvas, as_triple("tile", tile), timesteps)


def _from_fastvideo(
    content: Mapping[str, Any], canvas: Any, tile: Triple, timesteps: Any
) -> dict[str, Any]:
    """Its keys are "step_layer_head"."""
    table = {}
    for key, window in content.items():
        if not (match := _FASTVIDEO_KEY.fullmatch(key)):
            raise InvalidInputError(f"it has the key {key!r:.40}; expected step_layer_head.")
        table[tuple(map(int, match.groups()))] = as_triple(key, window)
    if not table:
        raise InvalidInputError("it holds no windows.")
    steps, layers, heads = (range(min(max(a), len(table)) + 1) for a in zip(*table, strict=True))
    for place in itertools.product(steps, layers, heads):
        if place not in table:
            raise InvalidInputError(f"it lacks the key {'_'.join(map(str, place))}.")
    if canvas is None:
        largest = tuple(map(max, zip(*table.values(), strict=True)))
        canvas = next((c for c in _FASTVIDEO_CANVASES if tile_counts(c, tile) == largest), None)
        if canvas is None:
            raise InvalidInputError(
                f"its largest window, {largest}, covers none of FastVideo's canvases. Name the one "
                "that it was made for: `Schedule.from_fastvideo(path, canvas=...)`."
            )
    windows = [[[table[step, layer, h] for h in heads] for layer in layers] for step in steps]
    timesteps = timesteps.tolist() if hasattr(timesteps, "tolist") else timesteps
    return validated({"canvas": canvas, "tile": tile, "windows": windows, "timesteps": timesteps})


def write(path: File, fields: Mapping[str, Any]) -> None:
    content = {"version": VERSION, **validated(fields)}
    lines = [f"{json.dumps(n)}: {json.dumps(v, separators=(',', ':'))}" for n, v in content.items()]
    with replacing(Path(path)) as draft:
        draft.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")
