"""floyd's `lengths` for a rank whose rows, and blocks of columns, do not start at node 0.

A kernel counts them from 0, so it finds every padded pivot but only some padded pairs. The others
get inputs of 0, and their results are overwritten.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from attn_dispatch._contract.checks import LARGEST_INTEGER
from attn_dispatch._contract.tensors import with_rank, without_rank
from attn_dispatch._runtime import indices
from attn_dispatch.distributed._layout import Layout
from attn_dispatch.distributed._ranges import compact


class Padding:
    def __init__(self, layout: Layout, lengths: Tensor | Sequence[int]) -> None:
        self.layout, device = layout, layout.whole.device
        literal = not isinstance(lengths, Tensor)
        self.given = (
            lengths if isinstance(lengths, Tensor) else indices.from_literal("lengths", lengths)
        )
        valid = indices.widened(self.given).clamp(0, LARGEST_INTEGER)
        self.lengths = indices.for_kernel("floyd", "lengths", valid, literal, device)
        rows, counts = layout.share("i"), self.lengths.view(-1, 1, 1, 1, 1)
        self.rows = torch.arange(rows.start, rows.stop, device=device)[:, None, None] >= counts
        self.columns = torch.arange(layout.extents["k"], device=device)[:, None] >= counts
        self.pairs = self.rows | self.columns

    def cleared(self, local: Mapping[str, Any]) -> dict[str, Any]:
        changed = {**local, "lengths": self.lengths}
        if not self.layout.dims("i"):
            return changed
        paddings = (self.pairs, self.rows, self.rows, self.columns, self.columns)
        for name, padding in zip(self.layout.spec.names("value"), paddings, strict=True):
            changed[name] = local[name].masked_fill(padding, 0)
        if (given := local.get("bias")) is not None:
            bias = with_rank(compact(given), 5)
            shared = [axis for axis, size in enumerate(bias.shape) if size == 1]
            only_padding = self.pairs.all(shared, keepdim=True) if shared else self.pairs
            bias = without_rank(bias.masked_fill(only_padding, 0), given.ndim)
            changed["bias"] = bias.expand(given.shape)
        return changed

    def finished(self, results: Sequence[Tensor]) -> Sequence[Tensor]:
        """Also validates the lengths. Raising sooner would leave other ranks waiting for blocks."""
        whole = self.layout.whole
        indices.check_values(
            whole.spec, whole.problem.args._replace(lengths=self.given), whole.device
        )
        if not self.layout.dims("i"):
            return results
        statistics = (t.masked_fill(self.pairs[..., 0], -math.inf) for t in results[1:])
        return results[0].masked_fill(self.pairs, 0), *statistics
