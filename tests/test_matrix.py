"""Every backend on the devices here: the conformance cases, and seeded random ones."""

import pytest

from attn_dispatch.testing import cells, run_cell

# The interpreter is slow, and sees little difference between dtypes.
_QUICK = set(cells(backend="triton", quick=True))
MATRIX = [
    cell
    for cell in cells()
    if (cell.backend, cell.device) != ("triton", "cpu") or cell.dtype == "float16" or cell in _QUICK
]
RANDOM = cells(backend="reference", random=30) + cells(backend="triton,sm90", random=3)


@pytest.mark.parametrize("cell", MATRIX + RANDOM, ids=str)
def test_cell(cell):
    outcome = run_cell(cell)
    if outcome.status in ("declined", "no-hardware") and cell.backend != "reference":
        pytest.skip(f"{outcome.status}: {outcome.reason}")
    assert outcome.status in ("passed", "interpreted"), outcome.reason
