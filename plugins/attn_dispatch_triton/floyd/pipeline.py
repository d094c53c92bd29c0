"""Runs several launches over shared tensors with as little host time as can be.

A training step at small N waits for the host, not for the GPU. So the workspace is one allocation,
each address is looked up once, and no views are made.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn_dispatch_triton.launch import VECTOR_BYTES, Launch

_LINE_BYTES = 128


class Operand(NamedTuple):
    """A tensor that each call brings anew, or None that it brings in its place."""

    place: int
    strides: tuple[int, ...] | None = None
    shape: tuple[int, ...] | None = None


@dataclass(frozen=True, eq=False)
class Buffer:
    """A part of the workspace."""

    size: int
    dtype: torch.dtype
    over: "Buffer | None" = None
    """A buffer, just as large, whose memory this one shares."""


ABSENT = Operand(-1)
"""Stands for None in every call."""


class Stage(NamedTuple):
    launch: Launch
    tensors: Sequence[Operand | Buffer]
    """In the order of the kernel's parameters."""


class Pipeline:
    """Runs `stages` on calls that bring `count` operands.

    The first operand gives the workspace its device, and has `dtype`.
    """

    def __init__(self, count: int, dtype: torch.dtype, stages: Sequence[Stage]) -> None:
        used = (tensor for stage in stages for tensor in stage.tensors)
        self._buffers = tuple(dict.fromkeys(t for t in used if isinstance(t, Buffer)))
        offsets: dict[Buffer, int] = {}
        end = 0
        for owner in dict.fromkeys(buffer.over or buffer for buffer in self._buffers):
            offsets[owner] = end
            end += -(-owner.size * owner.dtype.itemsize // _LINE_BYTES) * _LINE_BYTES
        self._size = end // dtype.itemsize
        self._offsets = tuple(offsets[buffer.over or buffer] for buffer in self._buffers)

        def place(tensor: Operand | Buffer) -> int:
            """Among the operands, then the buffers, then None."""
            if isinstance(tensor, Operand):
                return tensor.place
            return count + self._buffers.index(tensor)

        self._steps = [
            (launch, operator.itemgetter(*map(place, tensors))) for launch, tensors in stages
        ]
        self._direct: list[tuple[Callable[[Any], None], Any]] = []

    def __call__(self, tensors: Sequence[Tensor | None]) -> None:
        if self.replay(tensors):
            return
        workspace = self._allocate(tensors)
        views = [
            workspace.view(buffer.dtype).narrow(0, offset // buffer.dtype.itemsize, buffer.size)
            for offset, buffer in zip(self._offsets, self._buffers, strict=True)
        ]
        for launch, pick in self._steps:
            launch(*pick((*tensors, *views, None)))
        direct = [(launch.direct, pick) for launch, pick in self._steps if launch.direct]
        if len(direct) == len(self._steps):
            self._direct = direct

    def replay(self, tensors: Sequence[Tensor | None]) -> bool:
        """Runs by address and returns True, if all is compiled and every address is aligned."""
        if not self._direct:
            return False
        addresses = [None if tensor is None else tensor.data_ptr() for tensor in tensors]
        for address in addresses:
            if address and address % VECTOR_BYTES:
                return False
        workspace = self._allocate(tensors)  # held until the last launch is in the stream
        start = workspace.data_ptr()
        addresses += [start + offset for offset in self._offsets]
        addresses.append(None)
        for launch, pick in self._direct:
            launch(pick(addresses))
        return True

    def _allocate(self, tensors: Sequence[Tensor | None]) -> Tensor:
        assert tensors[0] is not None
        return tensors[0].new_empty(self._size)
