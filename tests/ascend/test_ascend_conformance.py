"""The whole conformance suite, through the plugin, on the stand-ins."""

import re

import pytest

from attn_dispatch.testing import cells, run_cell
from attn_dispatch_ascend.runtime import SPARSE_OPS

# Any other refusal, such as one for the cost of padding, would leave cases silently unchecked.
REFUSALS = {
    "floyd": r"not torch.float(32|64)|`(bias|softcap|dropout_p)`|varies over [HK]",
    "block_sparse": r"not torch.float64",
    "sliding_tile": r"not torch.float64",
    "sliding_chunk_2d": r"not torch.float64|`(rel|global)_bias`",
    "split_k": r"not torch.float(32|64)|`(softcap|bias|fp8_cache|value_head_size)`",
}
SHARED = "plain heads_inside misaligned large_logits negative_scale zero_scale head_size_20"
MUST_RUN = {
    "floyd": "npu_shape padded_batch mask_pivots many_rows many_columns known_masked_mean "
    "lengths lengths_unequal_axes lengths_all_zero lengths_long_columns",
    "block_sparse": "uneven_rows variable_sizes nothing_chosen grouped_shared_mask",
    "sliding_tile": "raster text text_first ragged_raster ragged_text_first grouped_heads",
    "sliding_chunk_2d": "ragged exact cyclic globals longformer neighbor_ragged neighbor_off_grid",
    "split_k": "nan_past_lengths left_padding causal paged paged_causal expanded_heads "
    "window window_alone window_one_query window_paged window_prefill sinks sinks_extreme",
}
# The suite runs both kernels of these ops where both accept a case.
MUST_RUN_SPARSE = {
    ("block_sparse", "forward"): "plain large_logits expanded variable_sizes nothing_chosen",
    ("block_sparse", "backward"): "head_size_128 short_blocks_128 short_blocks_256 huge_block",
    ("sliding_tile", "forward"): "plain large_logits expanded text text_first ragged_text_first",
    ("sliding_tile", "backward"): "head_size_128 ragged_text_last full_windows tile_of_192",
}


@pytest.mark.parametrize(
    ("op", "direction"),
    [(op, "forward") for op in REFUSALS] + [(op, "backward") for op in REFUSALS if op != "split_k"],
)
def test_conformance(npu, op, direction):
    expected_refusal = f"{REFUSALS[op]}|no gradient through the LSE"
    matrix = [c for c in cells(backend="ascend", device="cpu", op=op) if c.direction == direction]
    ran, sparse, wrong = set(), set(), []
    for outcome in map(run_cell, matrix):
        if outcome.status == "interpreted":
            ran.add(outcome.cell.case)
        elif outcome.status != "declined" or not re.search(expected_refusal, outcome.reason):
            wrong.append(f"{outcome.cell}: {outcome.status}: {outcome.reason}")
        if any(name == SPARSE_OPS[direction] for name, _ in npu):
            sparse.add(outcome.cell.case)
        npu.clear()
    assert not wrong, "\n".join(wrong)
    assert ran >= {*SHARED.split(), *MUST_RUN[op].split()}
    assert sparse >= set(MUST_RUN_SPARSE.get((op, direction), "").split())
