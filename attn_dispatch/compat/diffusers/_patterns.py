"""The three ways in which `sparsify` decides who attends to whom."""

import contextlib
import logging
from typing import Any, NamedTuple

from attn_dispatch import InvalidInputError
from attn_dispatch.compat.diffusers._schedule import Schedule
from attn_dispatch.compat.diffusers._ticket import Call
from attn_dispatch.compat.diffusers._windows import Triple, Windows, spelt, tile_counts

_logger = logging.getLogger("attn_dispatch")


class Blocks(NamedTuple):
    top_p: float | None
    top_k: int | None


class Pattern:
    """As it is, dense."""

    by_timestep = False
    """Whether `row` needs it. Reading it waits for the GPU."""

    def __init__(self, tile: Triple) -> None:
        self.tile = tile
        self.notes: list[str] = []

    def row(self, component: str, timestep: float, step: int) -> int:
        """What a call passes to `choose` as its `step`."""
        return step

    def choose(self, call: Call, layer: int) -> Windows | Blocks | None:
        """None is dense."""
        return None

    def around_dense(self, attention: Any) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def note(self, text: str) -> None:
        """Say once what the user may not expect."""
        if text not in self.notes:
            self.notes.append(text)
            _logger.warning("attn_dispatch: %s", text)


class FixedWindows(Pattern):
    def __init__(self, tile: Triple, windows: Windows) -> None:
        super().__init__(tile)
        self.windows = windows
        self._smallest = [min(sides) for sides in zip(*windows, strict=True)]

    def choose(self, call: Call, layer: int) -> Windows:
        canvas = call.tokens.canvas
        if all(map(int.__ge__, self._smallest, tile_counts(canvas, self.tile))):
            self.note(
                f"The window covers the {spelt(canvas)} canvas in tiles of {spelt(self.tile)}, so "
                "attention is dense there."
            )
        return self.windows


class ChosenBlocks(Pattern):
    def __init__(self, tile: Triple, blocks: Blocks) -> None:
        super().__init__(tile)
        self.blocks = blocks

    def choose(self, call: Call, layer: int) -> Blocks:
        return self.blocks


class Scheduled(Pattern):
    by_timestep = True

    def __init__(self, schedule: Schedule, components: list[str]) -> None:
        super().__init__(schedule.tile)
        self.schedule = schedule
        self._rows = {name: self._rows_of(name, len(components) > 1) for name in components}

    def _rows_of(self, component: str, has_siblings: bool) -> list[int]:
        owners = self.schedule.components or ("",) * len(self.schedule.windows)
        own = [row for row, owner in enumerate(owners) if owner == component]
        if has_siblings and not own:
            raise InvalidInputError(
                f"the schedule has no step of `{component}`. Calibrate the pipeline itself, or "
                "pass each transformer with its own schedule."
            )
        return own or list(range(len(owners)))

    def row(self, component: str, timestep: float, step: int) -> int:
        timesteps, last = self.schedule.timesteps, len(self.schedule.windows) - 1
        if timesteps is None:
            if step > last:
                self.note(f"The schedule ends after {last + 1} steps; later ones repeat its last.")
            return min(step, last)
        row = min(self._rows[component], key=lambda row: abs(timesteps[row] - timestep))
        if abs(timesteps[row] - timestep) > 0.5:
            self.note("A timestep is not in the schedule; each such takes the nearest that is.")
        return row

    def choose(self, call: Call, layer: int) -> Windows:
        canvas = call.tokens.canvas
        if canvas != self.schedule.canvas:
            self.note(
                f"The schedule is for a {spelt(self.schedule.canvas)} canvas. On {spelt(canvas)} "
                "its windows keep their share of each axis, and their recall is unmeasured."
            )
        return self.schedule.windows_at(call.step, layer, canvas)
