"""Every backend on the devices here: the conformance cases, and seeded random ones."""

import re

import pytest

from attn_dispatch.testing import Cell, cells, run_cell

# The interpreter is slow, and sees little difference between dtypes.
_QUICK = set(cells(backend="triton", quick=True))
MATRIX = [
    cell
    for cell in cells()
    if (cell.backend, cell.device) != ("triton", "cpu") or cell.dtype == "float16" or cell in _QUICK
]
RANDOM = cells(backend="reference", random=30) + cells(backend="triton,sm90", random=3)
# Random cases that once failed here.
RANDOM += [
    Cell("floyd", "random_557", "reference", "cpu", "float32", direction)
    for direction in ("forward", "backward")
]

# A cell's name, and the reason that it may be declined for. Any other refusal fails, since it would
# leave a kernel unchecked.
REFUSALS = {
    r"-(triton|sm90|ascend)-.*-float64-": r"not torch\.float64",
    r"-triton-cpu-bfloat16-": "interpreter computes bfloat16 wrongly|through the LSE",
    r"^split_k-.*-(triton|ascend)-.*-backward": "has no backward for split_k",
    r"^block_sparse-(short_blocks_24|huge_block)-(triton|sm90)-": "block_size",
    r"^floyd-.*-sm90-": r"I, K and J are .*\b(6[5-9]|[7-9]\d|\d{3})\b",
    r"^floyd-.*-sm90-.*-backward": "no gradient for `bias`",
    r"-sm90-.*-float32-": r"not torch\.float32",
    r"-head_size_(16|20|48|256)-sm90-": "takes head sizes",
    r"-sm90-.*-allow_8bit$": r"the tiles grow|takes head sizes \(128,\), not 64",
    r"-sm90-": "its CUDA library was not built",  # tests/sm90 fails if it should have been
    r"-cudnn-": r"frontend is|not torch\.float|head size|multiples of 64|the LSE|heads in all",
    r"-cudnn-cuda": r"on sm_1\d\d |not on .*sm_12",  # Blackwell's narrower limits
    r"-ascend-": r"not torch\.float32|does not support `|mask that varies|through the LSE",
}
# These serve hardware that the machine may lack. `triton` has its interpreter.
NEEDS_HARDWARE = ("sm90", "cudnn", "ascend")


def is_expected(outcome):
    if outcome.status == "no-hardware":
        return outcome.cell.backend in NEEDS_HARDWARE
    return outcome.status == "declined" and any(
        re.search(name, str(outcome.cell)) and re.search(reason, outcome.reason)
        for name, reason in REFUSALS.items()
    )


@pytest.mark.parametrize("cell", MATRIX + RANDOM, ids=str)
def test_cell(cell):
    outcome = run_cell(cell)
    if is_expected(outcome):
        pytest.skip(f"{outcome.status}: {outcome.reason}")
    assert outcome.status in ("passed", "interpreted"), f"{outcome.status}: {outcome.reason}"
