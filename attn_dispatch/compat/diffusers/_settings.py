"""What the user asked for, and what has happened since."""

import math
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from attn_dispatch.compat.diffusers._patterns import Pattern


class Clock:
    """Counts steps by their timesteps, which fall during a run."""

    def __init__(self) -> None:
        self._steps: dict[float, int] = {}
        self.restart()

    def restart(self) -> None:
        self._timestep = -math.inf

    def advance(self, timestep: float) -> int:
        if timestep > self._timestep:
            self._steps = {}
        self._timestep = timestep
        # Guidance, and some schedulers, repeat a timestep.
        return self._steps.setdefault(timestep, len(self._steps))

    def step_at(self, timestep: float) -> int | None:
        """Which step of the latest run had this timestep."""
        return self._steps.get(timestep)


@dataclass
class Settings:
    """The transformers of a pipeline share them."""

    pattern: Pattern
    dense_steps: int = 0
    dense_layers: int = 0
    allow_8bit: bool = False
    backend: Any = None
    clock: Clock = field(default_factory=Clock)


@dataclass
class LayerCounts:
    name: str
    sparse: int = 0
    dense: int = 0
    densities: Tensor | float = 0.0
    """Their sum over the sparse calls. For chosen blocks it stays on the device."""
    backends: set[str] = field(default_factory=set)
