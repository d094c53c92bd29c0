"""`sparsify` and its handle."""

import numbers
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

from attn_dispatch import InvalidInputError, use_backend
from attn_dispatch.compat.diffusers import diffusers_private
from attn_dispatch.compat.diffusers._models import Transformer, transformers_of
from attn_dispatch.compat.diffusers._patch import Patch
from attn_dispatch.compat.diffusers._patterns import (
    Blocks,
    ChosenBlocks,
    FixedWindows,
    Pattern,
    Scheduled,
)
from attn_dispatch.compat.diffusers._router import Router
from attn_dispatch.compat.diffusers._schedule import Schedule
from attn_dispatch.compat.diffusers._settings import Settings
from attn_dispatch.compat.diffusers._windows import Windows, as_triple, is_count


class LayerReport(NamedTuple):
    """What one self-attention layer has run since `sparsify`."""

    name: str
    backends: tuple[str, ...]
    """Those that ran its sparse calls."""
    density: float | None
    """The mean over its sparse calls."""
    sparse_calls: int
    dense_calls: int


class Handle:
    """What `sparsify` returns. The model stays sparse whether or not it is kept."""

    def __init__(self, transformers: list[Transformer], settings: Settings) -> None:
        for transformer in transformers:
            diffusers_private.ulysses(transformer.module)
        self._settings = settings
        self._patches = [Patch(model, Router(model, settings)) for model in transformers]
        for patch in self._patches:
            patch.install()

    def remove(self) -> None:
        """Restore the model. It does nothing once a later `sparsify` has replaced this one."""
        for patch in self._patches:
            patch.retired = True
            patch.remove()

    def restart(self) -> None:
        """Count the next call as a run's first step, even if its timestep is below the last."""
        self._settings.clock.restart()

    @property
    def layers(self) -> list[LayerReport]:
        """The figures of `report`."""
        return [
            LayerReport(
                counts.name,
                tuple(sorted(counts.backends)),
                float(counts.densities) / counts.sparse if counts.sparse else None,
                counts.sparse,
                counts.dense,
            )
            for patch in self._patches
            for counts in patch.router.counts
        ]

    def report(self) -> str:
        """A table by layer: backend and density of the sparse calls, and the calls of each kind."""
        rows = [("layer", "backend", "density", "sparse calls", "dense calls")]
        for name, backends, density, sparse, dense in self.layers:
            share = "-" if density is None else f"{density:.1%}"
            rows.append((name, ",".join(backends) or "-", share, str(sparse), str(dense)))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join([*lines, *self._settings.pattern.notes])


def _windows(window: Any, heads: int) -> Windows:
    if not (isinstance(window, list | tuple) and window and isinstance(window[0], list | tuple)):
        return (as_triple("window", window),)
    if len(window) != heads:
        raise InvalidInputError(
            f"`window` has {len(window)} triples; expected one, or one for each of the "
            f"{heads} heads."
        )
    return tuple(as_triple("window", triple) for triple in window)


def check_share(name: str, value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 < float(value) <= 1:
        raise InvalidInputError(f"`{name}` is {value!r}; expected a number above 0 and at most 1.")


def check_count(name: str, value: Any, least: int) -> None:
    if not is_count(value, least):
        raise InvalidInputError(
            f"`{name}` is {value!r}; expected an integer from {least} to 2^31 - 1."
        )


def _pattern(transformers: list[Transformer], tile: Any, ways: dict[str, Any]) -> Pattern:
    given = [name for name, value in ways.items() if value is not None]
    if len(given) != 1:
        raise InvalidInputError(
            f"`sparsify` got {' and '.join(given) or 'no pattern'}; expected one of `window`, "
            "`top_p`, `top_k` and `schedule`. `top_p=0.9` needs no tuning, and `calibrate` finds "
            "windows."
        )
    first, value = transformers[0], ways[given[0]]
    if given == ["schedule"]:
        if not isinstance(value, Schedule | str | os.PathLike):
            raise InvalidInputError(f"`schedule` is {value!r:.60}; expected a Schedule or a path.")
        schedule = value if isinstance(value, Schedule) else Schedule.load(value)
        schedule = schedule._checked_for(first.architecture)
        if tile is not None and as_triple("tile", tile) != schedule.tile:
            raise InvalidInputError(f"`tile` is {tile}, but the schedule's is {schedule.tile}.")
        return Scheduled(schedule, [transformer.component for transformer in transformers])
    tile = first.kind.tile if tile is None else as_triple("tile", tile)
    if given == ["window"]:
        return FixedWindows(tile, _windows(value, first.architecture.heads))
    if given == ["top_p"]:
        check_share("top_p", value)
        return ChosenBlocks(tile, Blocks(float(value), None))
    check_count("top_k", value, 1)
    return ChosenBlocks(tile, Blocks(None, int(value)))


def sparsify(
    model: Any,
    *,
    tile: Sequence[int] | None = None,
    window: Sequence[int] | Sequence[Sequence[int]] | None = None,
    top_p: float | None = None,
    top_k: int | None = None,
    schedule: Schedule | str | os.PathLike[str] | None = None,
    dense_steps: int = 0,
    dense_layers: int = 0,
    allow_8bit: bool = False,
    backend: str | Sequence[str] | None = None,
) -> Handle:
    """Make a diffusers transformer's self-attention sparse, in place of any earlier `sparsify`.

    Give one of `window`, `top_p`, `top_k` and `schedule`. The canvas is found in each call.

    Args:
        model: The transformer; or a pipeline, for all of its transformers.
        tile: In tokens: frames, height and width. Each model has a default.
        window: In tiles, as `sliding_tile` takes it: one triple, or one for each head.
        top_p, top_k: Choose blocks in each call, as `patterns.top_blocks` does.
        schedule: From `calibrate`, or the path of a saved one or of a FastVideo table.
        dense_steps, dense_layers: How many of the first stay dense.
        allow_8bit, backend: As the ops take them.
    """
    transformers = transformers_of(model)
    ways = {"window": window, "top_p": top_p, "top_k": top_k, "schedule": schedule}
    pattern = _pattern(transformers, tile, ways)
    check_count("dense_steps", dense_steps, 0)
    check_count("dense_layers", dense_layers, 0)
    if dense_layers >= (layers := transformers[0].architecture.layers):
        raise InvalidInputError(
            f"`dense_layers` is {dense_layers}, which leaves none of the {layers} layers sparse."
        )
    if not isinstance(allow_8bit, bool):
        raise InvalidInputError(f"`allow_8bit` is {allow_8bit!r}; expected True or False.")
    if backend is not None:
        with use_backend(backend):  # Refuses an unknown name.
            pass
    return Handle(transformers, Settings(pattern, dense_steps, dense_layers, allow_8bit, backend))
