"""The matrix as pytest tests: `pytest --pyargs attn_dispatch.testing -k mybackend`."""

import pytest

from attn_dispatch.testing import Cell, cells, run_cell


@pytest.mark.parametrize("cell", cells(), ids=str)
def test_conformance(cell: Cell) -> None:
    outcome = run_cell(cell)
    if outcome.status in ("declined", "no-hardware"):
        pytest.skip(f"{outcome.status}: {outcome.reason}")
    assert outcome.status != "failed", outcome.reason
