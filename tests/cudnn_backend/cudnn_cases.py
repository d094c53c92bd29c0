"""The conformance cases at head size 128, the only one that most of the library's kernels take."""

import copy
import dataclasses

from attn_dispatch._select import registry
from attn_dispatch.testing import Cell, run_cell
from attn_dispatch.testing.cases import cases_of

CASES = {
    (op, case.name): case
    for op in ("block_sparse", "sliding_tile")
    for case in cases_of(registry.op_spec(op))
    if case.permission is None
}


def widened(case):
    def build(make):
        wide = copy.copy(make)
        wide.qkv = lambda *shape, **options: make.qkv(*shape[:3], 128, **options)
        return case.build(wide)

    return dataclasses.replace(case, build=build, lse_gradient=False)


def run_widened(op, name, device, direction):
    cell = Cell(op, name, "cudnn", device, "bfloat16", direction)
    return run_cell(cell, widened(CASES[op, name]))
