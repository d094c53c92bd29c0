"""The random numbers of a benchmark's inputs."""

from typing import Any

import torch
from torch import Tensor


class Draw:
    """Seeded random tensors, so that every contender in every process gets the same inputs."""

    def __init__(self, device: str, dtype: torch.dtype, seed: int = 0) -> None:
        self.device = device
        self.dtype = dtype
        self._source: dict[str, Any] = {
            "generator": None if device == "meta" else torch.Generator(device).manual_seed(seed),
            "device": device,
        }

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=self.dtype, **self._source)

    def uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, **self._source)

    def integers(self, low: int, high: int, count: int) -> Tensor:
        """`count` integers from `low` to `high`, both included."""
        return torch.randint(low, high + 1, (count,), dtype=torch.int32, **self._source)

    def permutation(self, count: int) -> Tensor:
        return torch.randperm(count, **self._source)

    def qkv(self, *shape: int) -> dict[str, Any]:
        return {name: self.normal(*shape) for name in ("q", "k", "v")}
