"""What the user asked for, and what has happened since."""

import math
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from attn_dispatch.compat.diffusers._patterns import Pattern


class Clock:
    """Counts steps by their timesteps, which fall during a run."""

    def __init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        self._timestep, self._step = -math.inf, 0

    def advance(self, timestep: float) -> int:
        if timestep != self._timestep:  # Guidance, and some schedulers, repeat one.
            self._step = self._step + 1 if timestep < self._timestep else 0
        self._timestep = timestep
        return self._step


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
