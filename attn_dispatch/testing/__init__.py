"""The conformance suite, and helpers for testing plugins.

Run it with `attn-dispatch check` or `pytest --pyargs attn_dispatch.testing`.
"""

from attn_dispatch._contract.case import Case, Maker
from attn_dispatch.testing._matrix import Cell, Outcome, cells, run_cell, run_cells
from attn_dispatch.testing._sandbox import forced_kernel, plugged_in, pretend_device
from attn_dispatch.testing._verify import dense

__all__ = [
    "Case",
    "Cell",
    "Maker",
    "Outcome",
    "cells",
    "dense",
    "forced_kernel",
    "plugged_in",
    "pretend_device",
    "run_cell",
    "run_cells",
]
