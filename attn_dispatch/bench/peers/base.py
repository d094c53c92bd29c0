"""What the benchmark asks of a peer."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from attn_dispatch.plugin import Quantization, SplitKArgs


class DeclinedError(Exception):
    """The contender does not do this kind of problem, or not on this machine."""


@dataclass(frozen=True)
class Runner:
    """A contender, ready to run on one set of inputs."""

    forward: Callable[[], Tensor]
    # For a peer that works on its own copies of q, k and v, `reordered` by `order`.
    leaves: Sequence[Tensor] = ()
    order: Tensor | None = None
    approximate: bool = False
    """It multiplies in 8 bits."""
    error_rule: Quantization | None = None
    """In which formats, if it says so."""


@dataclass(frozen=True)
class Peer:
    name: str
    op: str
    prepare: Callable[[Any], Runner]
    """Takes the op's Args and does what a user would do once, which is not timed."""
    devices: tuple[str, ...] = ("cuda",)
    no_backward: str = ""
    """Why it cannot train, if it cannot."""
    compiles: bool = False
    """Whether its first call takes long."""
    retune: Callable[[], None] | None = None
    """Forgets what an autotuner chose while other processes were using the card."""


def reordered(tensor: Tensor, order: Tensor) -> Tensor:
    """With token i taken from `order[i]`, and zeros where that is one past the last."""
    return torch.nn.functional.pad(tensor, (0, 0, 0, 1)).index_select(2, order)


def require_plain_decoding(args: SplitKArgs) -> None:
    options = (args.window, args.softcap, args.bias, args.sinks)
    unlike_q = (args.v.dtype, args.v.shape[3]) != (args.q.dtype, args.q.shape[3])
    if unlike_q or any(option is not None for option in options):
        raise DeclinedError("it is run on plain attention only")


def compiled(function: Callable[..., Any]) -> Callable[..., Tensor]:
    """`function` compiled for each shape that it meets, and never quietly run eagerly."""
    torch.compiler.config.recompile_limit = 256
    return torch.compile(function, fullgraph=True, dynamic=False)
