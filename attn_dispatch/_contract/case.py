"""A conformance case, and the source of its tensors."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from attn_dispatch._contract.tensors import FLOAT_DTYPES


class Maker:
    """Makes seeded tensors in one dtype, with the same values on every device.

    Its attribute `second` is True when it makes the new data for the replay of a CUDA graph.
    """

    def __init__(self, dtype: torch.dtype, device: torch.device | str, *, second: bool = False):
        self.dtype, self.device = dtype, torch.device(device)
        self.second = second
        self._generator = torch.Generator().manual_seed(1 + second)

    def randn(self, *shape: int, std: float = 1.0) -> Tensor:
        """Normally distributed values."""
        values = torch.randn(shape, generator=self._generator, device="cpu") * std
        return values.to(self.dtype).to(self.device)

    def chance(self, *shape: int, p: float = 0.5) -> Tensor:
        """A boolean tensor, each element True with probability `p`."""
        return (torch.rand(shape, generator=self._generator, device="cpu") < p).to(self.device)

    def permutation(self, count: int) -> Tensor:
        """The numbers below `count`, shuffled."""
        return torch.randperm(count, generator=self._generator, device="cpu").to(self.device)

    def ints(self, values: Any, dtype: torch.dtype = torch.int32) -> Tensor:
        """`values` as a tensor on the device."""
        return torch.tensor(values, dtype=dtype, device=self.device)

    def qkv(
        self,
        batch: int,
        heads: int,
        length: int,
        head_size: int,
        *,
        kv_heads: int | None = None,
        kv_length: int | None = None,
        std: float = 1.0,
    ) -> dict[str, Any]:
        """`q`, `k` and `v` by name; `std` is that of the first two."""
        keys = (batch, kv_heads or heads, length if kv_length is None else kv_length, head_size)
        q = self.randn(batch, heads, length, head_size, std=std)
        return {"q": q, "k": self.randn(*keys, std=std), "v": self.randn(*keys)}


@dataclass(frozen=True)
class Case:
    """One call that every backend which accepts it must get right, in both directions."""

    name: str
    build: Callable[[Maker], Mapping[str, Any]]
    """Makes the call's arguments, by name. NaN marks padding, whose gradient must be 0."""
    dtypes: Sequence[torch.dtype] = FLOAT_DTYPES
    """By default fp16, bf16, fp32 and fp64."""
    quick: bool = False
    """Part of `--quick`."""
    large: bool = False
    """Too big for a CPU."""
    forward_only: bool = False
    grad_out: Callable[[Tensor], Tensor] | None = None
    """Reshapes or replaces the random gradient of the output."""
    lse_gradient: bool = False
    """The backward also gets a gradient for the LSE."""
    frozen: Collection[str] = ()
    """Differentiable arguments that want no gradient."""
    cancelling: float = 0.0
    """For an output built to cancel: the size of its terms."""
    replay: bool = False
    """On a GPU, also capture it in a CUDA graph and replay it on a `second` maker's data."""
    expect: Callable[[Mapping[str, Any], Mapping[str, Tensor]], None] | None = None
    """Asserts known values, given the arguments and "out", "lse", "grad_q" and so on."""
    padded_queries: Callable[[Mapping[str, Any]], Tensor] | None = None
    """From the arguments, a mask like the LSE. The gradients arrive with NaN where it is True."""
    permission: str | None = None
    """Only for the kernels that need this permission."""


def pad_with_nan(call: dict[str, Any], padding: Tensor) -> dict[str, Any]:
    """Fill keys and values with NaN where `padding`, `[B or 1,Skv]`, is True."""
    for name in "kv":
        call[name].masked_fill_(padding[:, None, :, None], math.nan)
    return call
