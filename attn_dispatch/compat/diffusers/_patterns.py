"""The three ways in which `sparsify` decides who attends to whom."""

import contextlib
import logging
import math
from typing import Any, NamedTuple

from attn_dispatch import InvalidInputError
from attn_dispatch.compat._chosen_blocks import block_tokens
from attn_dispatch.compat.diffusers._schedule import Schedule
from attn_dispatch.compat.diffusers._ticket import Call
from attn_dispatch.compat.diffusers._tokens import Tokens
from attn_dispatch.compat.diffusers._windows import Triple, Windows, spelt, tile_counts

_logger = logging.getLogger("attn_dispatch")


class Blocks(NamedTuple):
    top_p: float | None
    top_k: int | None


class Pattern:
    """As it is, dense."""

    by_timestep = False
    """Whether `row` needs it. Reading it waits for the GPU."""
    counts_steps = False
    """Whether `row` needs the step."""
    without_it = "stays dense. Pass the pipeline itself to `sparsify`"
    """What becomes of a pipeline's transformer that was not passed."""

    def __init__(self, tile: Triple) -> None:
        self.tile = tile
        self.notes: list[str] = []

    def notice(self, tokens: Tokens) -> None:
        """Make any note that a call's canvas calls for."""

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

    def notice(self, tokens: Tokens) -> None:
        canvas = tokens.canvas
        if all(map(int.__ge__, self._smallest, tile_counts(canvas, self.tile))):
            self.note(
                f"The window covers the {spelt(canvas)} canvas in tiles of {spelt(self.tile)}, so "
                "attention is dense there."
            )

    def choose(self, call: Call, layer: int) -> Windows:
        return self.windows


class ChosenBlocks(Pattern):
    def __init__(self, tile: Triple, blocks: Blocks) -> None:
        super().__init__(tile)
        self.blocks = blocks

    def notice(self, tokens: Tokens) -> None:
        # Video tokens that share a block with text are always seen.
        rounded, size = math.floor if tokens.others else math.ceil, block_tokens(self.tile)
        count = rounded(math.prod(tokens.canvas) / size)
        if self.blocks.top_p == 1 or (self.blocks.top_k or 1) >= count:
            self.note(
                f"The choice covers the {spelt(tokens.canvas)} canvas in blocks of {size} tokens, "
                "so attention is dense there."
            )

    def choose(self, call: Call, layer: int) -> Blocks:
        return self.blocks


class Scheduled(Pattern):
    by_timestep = True

    def __init__(self, schedule: Schedule, components: list[str]) -> None:
        super().__init__(schedule.tile)
        self.schedule = schedule
        self.counts_steps = schedule.timesteps is None
        self._rows: dict[str, list[int]] = {}
        for row, owner in enumerate(schedule.components or ()):
            self._rows.setdefault(owner, []).append(row)
        if len(components) > 1 and (absent := [c for c in components if c not in self._rows]):
            raise InvalidInputError(
                f"the schedule has no step of `{absent[0]}`. Calibrate the pipeline itself, with "
                "enough steps to reach both transformers, or pass each with its own schedule."
            )

    def notice(self, tokens: Tokens) -> None:
        if tokens.canvas != self.schedule.canvas:
            self.note(
                f"The schedule is for a {spelt(self.schedule.canvas)} canvas. On "
                f"{spelt(tokens.canvas)} its windows keep their share of each axis, and their "
                "recall is unmeasured."
            )

    def row(self, component: str, timestep: float, step: int) -> int:
        if component and self._rows and component not in self._rows:
            self.note(f"The schedule has no step of `{component}`, which takes another's windows.")
        timesteps, last = self.schedule.timesteps, len(self.schedule.windows) - 1
        if timesteps is None:
            if step > last:
                self.note(f"The schedule ends after {last + 1} steps; later ones repeat its last.")
            return min(step, last)
        rows = self._rows.get(component) or range(last + 1)
        row = min(rows, key=lambda row: abs(timesteps[row] - timestep))
        if abs(timesteps[row] - timestep) > 0.5:
            self.note("A timestep is not in the schedule; each such takes the nearest that is.")
        return row

    def choose(self, call: Call, layer: int) -> Windows:
        return self.schedule.windows_at(call.step, layer, call.tokens.canvas)
