"""What the tests that need a Hopper GPU share."""

import pytest
import torch

from attn_dispatch.testing import Case, Cell, run_cell

ON_HOPPER = [
    pytest.mark.gpu,
    pytest.mark.skipif(
        torch.cuda.is_available() and torch.cuda.get_device_capability() != (9, 0),
        reason="needs a Hopper GPU",
    ),
]
DTYPES = pytest.mark.parametrize("dtype", ["float16", "bfloat16"])


def assert_conforms(op, build, dtype, **traits):
    case = Case("load", build, **traits)
    for direction in "forward", "backward":
        outcome = run_cell(Cell(op, "load", "sm90", "cuda", dtype, direction), case)
        assert outcome.status == "passed", outcome.reason
