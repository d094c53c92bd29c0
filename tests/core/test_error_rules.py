"""The suite judges a kernel that needs a permission by its own rule, and still fails wrong ones."""

import dataclasses
import json
import math

import pytest
import torch
from eight_bits import E4M3, RULE, Emulation
from helpers import REFERENCE, backend, kernel

import attn_dispatch as ad
from attn_dispatch import cli
from attn_dispatch.plugin import BlockSparseArgs, ErrorBounds
from attn_dispatch.testing import Case, Cell, Maker, cells, run_cell
from attn_dispatch.testing._accuracy import TYPICAL_FACTOR
from attn_dispatch.testing._quantization import quantization_bounds

BLOCKS, TILES = "block_sparse", "sliding_tile"


def outcome(narrow, case, built=None):
    cell = Cell(narrow.op, case, "narrow", "cpu", "float16", "forward", "allow_8bit")
    with backend("narrow", narrow):
        return run_cell(cell, built)


@pytest.mark.parametrize(
    ("emulation", "op", "case"),
    [
        (Emulation(key_group=8), BLOCKS, "8bit_partial_blocks_mixed"),
        (Emulation(key_group=8), TILES, "8bit_even_raster_mixed"),
        (Emulation(key_group=8), BLOCKS, "8bit_no_valid_key"),
        (Emulation(key_group=8), TILES, "known_text_first_means"),
        (Emulation(key_group=4096), BLOCKS, "large_logits"),
        (Emulation(sampled=2, sums_rounded_weights=True), BLOCKS, "8bit_zero_blocks"),
        (Emulation(centers_values=False, largest_weight=1), TILES, "plain"),
        (Emulation(), BLOCKS, "allow_8bit"),
    ],
)
def test_a_kernel_that_does_what_it_states_passes(emulation, op, case):
    result = outcome(emulation.kernel(op), case)
    assert (result.status, result.reason) == ("passed", "")


class DropsABlock(Emulation):
    def visible(self, args, rows):
        """Only the second 64 queries lose it."""
        keys = torch.arange(args.k.shape[2])
        return super().visible(args, rows) & ~((rows[:, None] // 64 == 1) & (keys // 64 == 1))


class KeepsTheMeanInTheLse(Emulation):
    def restored_lse(self, lse, shift):
        return lse


class GivesEmptyRowsTheMean(Emulation):
    def restored_out(self, out, v_mean, total):
        return out.nan_to_num() + v_mean


class AveragesPadding(Emulation):
    def mean(self, tokens, valid):
        return tokens.nanmean(2, keepdim=True)


class ScalesKeysByPadding(Emulation):
    def largest_keys(self, k, valid):
        return super().largest_keys(k, ~k.isnan())


class ScalesValuesByPadding(Emulation):
    def largest_values(self, v, valid):
        return super().largest_values(v, ~v.isnan())


class DividesByZero(Emulation):
    def scale(self, largest, top):
        return largest / top


class DoesNotCenter(Emulation):
    def mean(self, tokens, valid):
        return torch.zeros_like(tokens[:, :, :1])


class DoesNotScaleValues(Emulation):
    def values(self, v, valid):
        return self.to_e4m3(v.where(valid, 0))


class TakesTheNextRowsScale(Emulation):
    def queries(self, q):
        largest = q.abs().amax(3, keepdim=True)
        return super().queries(q) / largest * largest.roll(1, 2)


class RoundsToE5M2(Emulation):
    def to_e4m3(self, numbers):
        return numbers.to(torch.float8_e5m2).float()


class RoundsScoresInE4M3(Emulation):
    def to_int8(self, tokens, largest):
        scale = self.scale(largest, 448)
        return self.to_e4m3(tokens / scale) * scale


WRONG = [
    (DropsABlock(), BLOCKS, "8bit_partial_blocks", "out errs"),
    (DropsABlock(), TILES, "8bit_even_tiles", "out errs"),
    (KeepsTheMeanInTheLse(), TILES, "8bit_even_tiles_mixed", "lse errs"),
    (GivesEmptyRowsTheMean(), BLOCKS, "8bit_partial_blocks", "out errs"),
    (AveragesPadding(), BLOCKS, "8bit_huge_padding", "out errs"),
    (ScalesKeysByPadding(), BLOCKS, "8bit_huge_padding", "out errs"),
    (ScalesValuesByPadding(), BLOCKS, "8bit_infinite_padding", "is nan"),
    (DividesByZero(), BLOCKS, "8bit_zero_blocks", "is nan"),
    (DoesNotCenter(), BLOCKS, "8bit_large_key_mean", "out errs"),
    (DoesNotScaleValues(), BLOCKS, "8bit_far_from_one", "out errs"),
    (TakesTheNextRowsScale(), TILES, "8bit_even_tiles", "out errs"),
    (RoundsToE5M2(), TILES, "8bit_even_tiles", "out errs"),
    (RoundsScoresInE4M3(), BLOCKS, "large_logits", "errs"),
    (Emulation(levels=7), BLOCKS, "plain", "out errs"),
]


@pytest.mark.parametrize(
    ("wrong", "op", "case", "reason"), WRONG, ids=[type(row[0]).__name__ for row in WRONG]
)
def test_a_wrong_kernel_fails(wrong, op, case, reason):
    result = outcome(wrong.kernel(op), case)
    assert result.status == "failed" and reason in result.reason


def test_one_block_in_24_that_one_run_of_queries_loses_is_found():
    def build(make):
        return make.qkv(1, 1, 512, 64, kv_length=1536) | {"block_mask": make.chance(1, 8, 24, p=1)}

    result = outcome(DropsABlock().kernel(BLOCKS), "wide", Case("wide", build))
    assert "the 64 queries from [0, 0, 64]" in result.reason


def test_the_typical_error_has_the_bias_that_centered_bf16_values_keep_in_a_long_row():
    q, k, v = Maker(torch.bfloat16, "cpu").qkv(1, 1, 1, 32, kv_length=96_000, std=0).values()
    mask = torch.ones(1, 1, 1, 1500, dtype=torch.bool)
    with backend("narrow", Emulation().kernel(BLOCKS)):
        error = ad.block_sparse(q, k, v, mask, allow_8bit=True) - v.double().mean(2)
    args = BlockSparseArgs(q.double(), k.double(), v.double(), mask, None, 64, 1.0)
    plain = dataclasses.replace(RULE, centers_values=False)
    without, typical = (quantization_bounds(r, args).typical_out.norm() for r in (plain, RULE))
    assert without < error.norm() < TYPICAL_FACTOR * typical


def test_the_bounds_follow_the_formats_that_are_stated():
    coarse = dataclasses.replace(RULE, queries_and_keys=E4M3)
    honest = RoundsScoresInE4M3().kernel(BLOCKS, error_rule=coarse)
    assert outcome(honest, "large_logits").status == "passed"
    fine = dataclasses.replace(RULE, weights=torch.float16, values=torch.float16)
    for rule in (fine, None):
        assert outcome(Emulation().kernel(BLOCKS, error_rule=rule), "plain").status == "failed"


def off_by(amount):
    def run(problem, args, result):
        REFERENCE[TILES, "forward"].run(problem, args, result)
        result.out.add_(amount)

    return run


@pytest.mark.parametrize(
    ("amount", "bounds", "reason"),
    [
        (0.1, ErrorBounds(torch.tensor(0.1), torch.tensor(0.0)), ""),
        (0.12, ErrorBounds(torch.tensor(0.1), torch.tensor(0.0)), "more than its rule states"),
        (0.1, ErrorBounds(*torch.tensor([0.1, 0, 0.01])), "typical"),
        (0, ErrorBounds(torch.tensor(math.nan), torch.tensor(0.0)), "`out` is negative or not fin"),
        (0, ErrorBounds(torch.tensor(0.0), torch.ones(7)), "wrong `lse`"),
        (0, 0.1, "gave a float; expected ErrorBounds"),
    ],
)
def test_a_function_can_be_the_rule(amount, bounds, reason):
    def rule(args):
        assert args.q.dtype == torch.float64
        return bounds

    narrow = kernel(TILES, run=off_by(amount), permission="allow_8bit", error_rule=rule)
    result = outcome(narrow, "plain")
    assert result.status == ("failed" if reason else "passed") and reason in result.reason


def test_a_rule_loosens_nothing_for_the_backends_other_kernels():
    wrong = kernel(TILES, run=off_by(0.02), rank=1, name="exact")
    with backend("narrow", Emulation().kernel(TILES), wrong):
        result = run_cell(Cell(TILES, "allow_8bit", "narrow", "cpu", "float16", "forward"))
    assert result.status == "failed" and result.reason.startswith("narrow (exact): out errs")


def test_it_has_cells_of_its_own_so_that_an_exact_kernel_hides_no_refusal():
    narrow = Emulation().kernel(TILES, head_sizes=(128,))
    with backend("narrow", kernel(TILES), narrow):
        matrix = cells(backend="narrow", device="cpu")
        plain = [c for c in matrix if (c.case, c.dtype) == ("plain", "float16")]
        found = {(c.direction, c.permission): run_cell(c) for c in plain}
        assert cells(backend="narrow", permission="allow_8bit", random=2)[1].permission
    assert found["forward", ""].status == "passed"
    assert found["forward", "allow_8bit"].reason == "takes head sizes (128,), not 64"
    assert all(cell.permission for cell in matrix if cell.case.startswith("8bit_"))
    assert not any(cell.permission or "8bit_" in cell.case for cell in cells(backend="reference"))


def test_the_command_reports_those_cells(tmp_path, capsys):
    options = f"check --backend narrow --permission allow_8bit --random 2 --json {tmp_path}/c.json"
    with backend("narrow", Emulation().kernel(BLOCKS)), pytest.raises(SystemExit) as end:
        cli.main(options.split())
    saved = json.loads((tmp_path / "c.json").read_text())
    assert not end.value.code and "allow_8bit" in capsys.readouterr().out
    assert [(c["permission"], c["status"]) for c in saved["cells"]] == [
        ("allow_8bit", "passed")
    ] * 2
    with pytest.raises(ad.InvalidInputError, match="allow_8bit"):
        cells(permission="allow8bit")
