"""Runs several launches over shared tensors with as little host time as can be.

A training step at small N waits for the host, not for the GPU. So the workspace is one allocation,
each address is looked up once, and no views are made.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn_dispatch_triton.launch import VECTOR_BYTES, Launch

_LINE_BYTES = 128


class Buffer(NamedTuple):
    """A part of the workspace."""

    size: int
    dtype: torch.dtype
    over: str | None = None
    """An earlier buffer, just as large, whose memory this one shares."""


class Pipeline:
    """Each of `steps` is a launch and the names of its tensors; "None" stands for no tensor.

    `names` are those of the tensors that a call brings. The first gives the workspace its device,
    and has `dtype`.
    """

    def __init__(
        self,
        names: str,
        dtype: torch.dtype,
        buffers: Mapping[str, Buffer],
        steps: Sequence[tuple[Launch, str]],
    ) -> None:
        offsets: dict[str, int] = {}
        end = 0
        for name, buffer in buffers.items():
            offsets[name] = end if buffer.over is None else offsets[buffer.over]
            lines = -(-buffer.size * buffer.dtype.itemsize // _LINE_BYTES)
            end = max(end, offsets[name] + lines * _LINE_BYTES)
        self._size = end // dtype.itemsize
        self._offsets = tuple(offsets.values())
        self._buffers = tuple(buffers.values())
        order = [*names.split(), *buffers, "None"]
        self._steps = [
            (launch, operator.itemgetter(*map(order.index, wanted.split())))
            for launch, wanted in steps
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
