"""Sums every window's recall by step, layer and head."""

from typing import Any

import torch
from torch import Tensor

from attn_dispatch import patterns
from attn_dispatch.compat.diffusers._attention import Attention

# Measuring one query costs about as much as this many do in the dense model.
_COST_OF_A_SAMPLE = 160
_FEWEST_SAMPLES, _MOST_SAMPLES = 32, 512
# On a small canvas the host's time is the cost, so layers are measured together, as more heads.
_ELEMENTS_AT_ONCE, _LAYERS_AT_ONCE = 2**26, 8


class RecallSums:
    def __init__(self, samples: int | None) -> None:
        self.samples = samples
        self.candidates: tuple[tuple[int, ...], ...] = ()
        self._sums: dict[tuple[int, int], tuple[Tensor, int]] = {}
        self._waiting: list[tuple[int, int]] = []
        self._held: list[Tensor] = []
        """Queries and keys, `[B,layers,H,S,D]`."""
        self._options: dict[str, Any] = {}
        self._group: Any = None

    def add(self, attention: Attention) -> None:
        call = attention.call
        q, k = (attention.order.gather(tensor.detach()) for tensor in attention.qkv[:2])
        group = call.router, call.serial, q.device, q.dtype, q.shape
        layers = min(_ELEMENTS_AT_ONCE // max(q.numel(), 1), _LAYERS_AT_ONCE)
        if group != self._group:
            self._measure()
        if not self._waiting:
            affordable = call.tokens.total // _COST_OF_A_SAMPLE
            samples = self.samples or min(max(affordable, _FEWEST_SAMPLES), _MOST_SAMPLES)
            self._group = group
            self._options = {**attention.layout, "samples": samples, "seed": call.serial}
            if layers > 1:
                self._held = [t.new_empty(len(t), layers, *t.shape[1:]) for t in (q, k)]
        if layers > 1:  # Compiled code may reuse the tensors' memory, so they are copied.
            for held, tensor in zip(self._held, (q, k), strict=True):
                held[:, len(self._waiting)] = tensor
        else:
            self._held = [q[:, None], k[:, None]]
        self._waiting.append((call.step, attention.place.layer))
        if len(self._waiting) >= layers:
            self._measure()

    def _measure(self) -> None:
        places, held, self._waiting, self._held = self._waiting, self._held, [], []
        if not places:
            return
        q, k = (tensor[:, : len(places)].flatten(1, 2) for tensor in held)
        found = patterns.window_recalls(q, k, order="raster", **self._options)
        self.candidates = found.windows
        for place, recalls in zip(places, found.recalls.sum(0).chunk(len(places)), strict=True):
            total, count = self._sums.get(place, (None, 0))
            self._sums[place] = recalls if total is None else total + recalls, count + len(q)

    def means(self) -> dict[tuple[int, int], Tensor]:
        """`[heads,candidates]` on the host, by step and layer."""
        self._measure()
        if not self._sums:
            return {}
        totals, counts = zip(*self._sums.values(), strict=True)
        on_host = torch.stack([total.to(totals[0].device) for total in totals]).cpu()
        by_place = zip(self._sums, on_host, counts, strict=True)
        return {place: total / count for place, total, count in by_place}
