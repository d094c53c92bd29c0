"""What one call of a model tells its layers.

It travels with the rotary embedding, which every block hands to its attention. So a checkpoint
keeps it with the block's other arguments, and recomputes under the call that it belongs to.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn_dispatch.compat.diffusers._tokens import Tokens


def host_integers(values: Sequence[int]) -> Tensor:
    """Compiled code takes these as data, so new values cause no recompilation."""
    with torch.inference_mode(False):
        return torch.tensor(values, dtype=torch.int64, device="cpu")


class Call(NamedTuple):
    router: int
    """The key of the model's router."""
    serial: int
    step: int
    """The step of the run, or the row of a schedule."""
    dense_step: bool
    gradients: bool
    tokens: Tokens

    def numbers(self) -> Tensor:
        return host_integers([*self[:-1], *self.tokens.canvas, *self.tokens[1:]])

    @classmethod
    def from_numbers(cls, numbers: Tensor) -> "Call":
        router, serial, step, dense, gradients, frames, height, width, *others = numbers.tolist()
        tokens = Tokens((frames, height, width), *others)
        return cls(router, serial, step, bool(dense), bool(gradients), tokens)


CALL_SIZE = 11


class Ticket:
    """Not a container, so that offloading hooks leave `numbers` on the host."""

    def __init__(self, numbers: Tensor, ranks: int, router: Any) -> None:
        self.numbers, self.ranks = numbers, ranks
        self.router = router  # Keeps it alive for a checkpoint.
