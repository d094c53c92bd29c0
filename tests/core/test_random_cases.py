"""The random cases are the stress test, so none of an op's options may be missing from them."""

import pytest

from attn_dispatch._select import registry
from attn_dispatch.testing import Maker
from attn_dispatch.testing._random_cases import random_cases


@pytest.mark.parametrize(
    "op", ["floyd", "block_sparse", "sliding_tile", "sliding_chunk_2d", "split_k"]
)
def test_every_option_is_drawn(op):
    spec = registry.op_spec(op)
    calls = [case.build(Maker(case.dtypes[0], "cpu")) for case in random_cases(op, 40)]
    drawn = {name for call in calls for name, value in call.items() if value is not None}
    # A permission is given by the cell.
    wanted = set(spec.parameters) - set(spec.permissions)
    assert drawn >= wanted | ({"return_stats"} if spec.row_max else set())
