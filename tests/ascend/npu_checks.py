"""Runs a test's own call under the conformance suite's accuracy rule."""

from attn_dispatch.testing import Case, Cell, run_cell


def assert_conforms(op, build, *directions, dtype="bfloat16"):
    for direction in directions or ("forward", "backward"):
        outcome = run_cell(Cell(op, "own", "ascend", "cpu", dtype, direction), Case("own", build))
        assert outcome.status == "interpreted", f"{direction} {outcome.status}: {outcome.reason}"
