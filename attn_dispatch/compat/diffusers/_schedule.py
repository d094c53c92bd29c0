"""A window for each step, layer and head."""

import os
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from attn_dispatch import InvalidInputError
from attn_dispatch.compat.diffusers import _schedule_files
from attn_dispatch.compat.diffusers._models import Architecture
from attn_dispatch.compat.diffusers._windows import (
    Triple,
    Windows,
    as_triple,
    density,
    rescaled,
    spelt,
    tile_counts,
)


@dataclass(kw_only=True)
class Schedule:
    """A window for each step, layer and head. `calibrate`, `load` and `from_fastvideo` make one.

    At another resolution each window keeps its share of each axis. At another step count each
    call takes the step whose timestep is nearest.
    """

    tile: Triple
    model: str | None = None
    """The transformer's class; None if any with these layers and heads will do."""
    canvas: Triple = (1, 1, 1)
    other_tokens: int = 0
    """Those of text and of conditioning images, which see and are seen by everything."""
    windows: tuple[tuple[Windows, ...], ...] = field(default=(), repr=False)
    """By step, layer and head."""
    timesteps: tuple[float, ...] | None = field(default=None, repr=False)
    """Of each step, from 1000 to 0. Without them, steps are counted."""
    components: tuple[str, ...] | None = field(default=None, repr=False)
    """Which of a pipeline's transformers ran each step."""
    recalls: tuple[tuple[tuple[float, ...], ...], ...] | None = field(default=None, repr=False)
    """As measured, by step, layer and head."""
    attention_share: float | None = None
    """Of the dense model's time, as measured."""

    def __post_init__(self) -> None:
        if self.windows:
            vars(self).update(_schedule_files.validated(vars(self)))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Schedule":
        """Read a file that `save` wrote, or one of FastVideo's tables."""
        return cls(**_schedule_files.read(path))

    @classmethod
    def from_fastvideo(
        cls,
        path: str | os.PathLike[str],
        *,
        canvas: Sequence[int] | None = None,
        tile: Sequence[int] = _schedule_files.FASTVIDEO_TILE,
        timesteps: Sequence[float] | None = None,
    ) -> "Schedule":
        """Read one of FastVideo's `mask_strategy` tables, which hold nothing but windows.

        Args:
            canvas: What it was searched on. By default, the one of FastVideo's three whose tiles
                its largest window counts.
            tile: What its windows count; by default FastVideo's (6, 8, 8).
            timesteps: Those of its steps, so that it serves another step count too.
        """
        return cls(**_schedule_files.read_fastvideo(path, canvas, tile, timesteps))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it as JSON. If that fails, an earlier file stays as it was."""
        self._require_steps()
        _schedule_files.write(path, vars(self))

    def _require_steps(self) -> None:
        if not self.windows:
            raise InvalidInputError(
                "the schedule is empty: `calibrate` fills it when its block ends without an error."
            )

    def _checked_for(self, architecture: Architecture) -> "Schedule":
        """A copy, since the caller may have changed this one and may do so again."""
        self._require_steps()
        checked = replace(self)
        layers, heads = len(checked.windows[0]), len(checked.windows[0][0])
        if Architecture(self.model or architecture.name, layers, heads) != architecture:
            raise InvalidInputError(
                f"the schedule is for {self.model or 'a model'} with {layers} layers of {heads} "
                f"heads; this {architecture.name} has {architecture.layers} layers of "
                f"{architecture.heads} heads."
            )
        return checked

    def windows_at(self, step: int, layer: int, canvas: Sequence[int] | None = None) -> Windows:
        """Each head's window, on the schedule's own canvas or on another."""
        windows = self.windows[step][layer]
        if canvas is None or canvas == self.canvas:
            return windows
        old, new = (tile_counts(as_triple("canvas", c), self.tile) for c in (self.canvas, canvas))
        return tuple([rescaled(window, old, new) for window in windows])

    def densities(self, canvas: Sequence[int] | None = None) -> list[list[float]]:
        """The share of query-key pairs that attend, by step and layer."""
        self._require_steps()
        on = self.canvas if canvas is None else as_triple("canvas", canvas)
        return [
            [
                density(on, self.tile, self.windows_at(step, layer, on), self.other_tokens)
                for layer in range(len(layers))
            ]
            for step, layers in enumerate(self.windows)
        ]

    @property
    def density(self) -> float:
        """The mean of `densities()` over steps and layers."""
        return statistics.fmean(map(statistics.fmean, self.densities()))

    @property
    def recall(self) -> float | None:
        """The mean share of dense attention's weight that is kept; None if it was not measured."""
        return statistics.fmean(self._all_recalls()) if self.recalls else None

    @property
    def speedup(self) -> float | None:
        """Of the whole model, if attention's time follows its density; None without a timing."""
        share = self.attention_share
        return None if share is None else 1 / (1 - share + share * self.density)

    def _all_recalls(self) -> list[float]:
        return [recall for step in self.recalls or () for layer in step for recall in layer]

    def report(self, canvas: Sequence[int] | None = None) -> str:
        """Its density, recall and expected speed-up, and what it does on other runs."""
        mean, recall = self.density, "not measured"
        if self.recalls:
            recall = f"{self.recall:.3f} on average, {min(self._all_recalls()):.3f} at least"
        speedup = f"{1 / mean:.2f}x in attention"
        if self.attention_share is not None:
            speedup += f", {self.speedup:.2f}x in the model ({self.attention_share:.0%} attention)"
        resolution = "each window keeps its share of each axis"
        if canvas is not None:
            there = statistics.fmean(map(statistics.fmean, self.densities(canvas)))
            resolution += f"; density {there:.1%} on {spelt(as_triple('canvas', canvas))}"
        steps = "each call takes the step of the nearest timestep"
        if self.timesteps is None:
            steps = "steps are counted from the first, and those past the last repeat it"
        layers, heads = len(self.windows[0]), len(self.windows[0][0])
        return (
            f"{self.model or 'Any model'}: {len(self.windows)} steps, {layers} layers, "
            f"{heads} heads; canvas {spelt(self.canvas)}, tile {spelt(self.tile)}\n"
            f"density: {mean:.1%}\n"
            f"recall: {recall}\n"
            f"expected speed-up: {speedup}\n"
            f"at another resolution: {resolution}\n"
            f"at another step count: {steps}"
        )
