"""When the 8-bit forward is chosen, what `explain` says of it, and its workspace."""

import math
from random import Random

import pytest
import torch

import attn_dispatch as ad
from attn_dispatch_sm90 import abi, calls, eight_bit

WAN = {"canvas": (21, 45, 80), "tile": (6, 8, 8), "window": (3, 3, 5), "order": "raster"}


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def explained(op, tokens, heads=16, kv_heads=16, head_size=128, train=False, **options):
    q, k = meta(1, heads, tokens, head_size), meta(1, kv_heads, tokens, head_size)
    options = {"allow_8bit": True, "device": "h100"} | options
    return ad.explain(op, q.requires_grad_(train), k, k, **options)


def video(**changes):
    options = WAN | changes
    return explained("sliding_tile", math.prod(options["canvas"]), **options)


def blocks(count, **options):
    mask = meta(1, 1, count, count, dtype=torch.bool)
    return explained("block_sparse", 64 * count, block_mask=mask, **options)


def standing(choice):
    (verdict,) = (v for v in choice.verdicts if v.backend == "sm90" and "8-bit" in v.label)
    return choice.outcome(verdict)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({}, "chosen"),
        ({"tile": (1, 1, 7), "window": (21, 45, 12)}, "chosen"),
        ({"allow_8bit": False}, "declined: needs `allow_8bit=True`"),
        ({"train": True}, "declined: gradients are wanted"),
        ({"head_size": 64}, "declined: takes head sizes"),
        ({"tile": (2, 4, 4)}, "declined: padded to runs of 64 tokens, the tiles grow 2.23 times"),
        ({"tile": (3, 5, 5), "window": (5, 5, 5)}, "declined: padded"),
        ({"tile": (3, 3, 5), "window": (5, 9, 9)}, "eligible, but slower here: padded"),
        ({"window": (1, 1, 3)}, "eligible, but slower here: quantising pays from"),
        ({"scale": 1e9}, "eligible, but a `scale`"),
    ],
)
def test_explain_says_why(built_library, changes, words):
    assert standing(video(**changes)).startswith(words)


def test_the_device_judges_a_mask_only_where_8_bits_were_chosen_by_rank(built_library):
    large, small = blocks(1200), blocks(32)
    keys = round(64 * eight_bit.fewest_visits(large.problem))
    assert standing(large) == f"chosen, but in 16 bits if the mask keeps under {keys} keys a query"
    assert 1000 < keys < 4000
    assert "slower here" in standing(small)
    assert eight_bit.fewest_visits(small.problem) == 0


def test_grouped_heads_repay_sooner_and_partial_blocks_later():
    def fewest(**options):
        return eight_bit.fewest_visits(blocks(1200, **options).problem)

    sizes = meta(1, 1200, dtype=torch.int32)
    assert 0 < fewest(kv_heads=2) < fewest() < fewest(kv_block_sizes=sizes)


def workspace(library, problem, strides=(1, 1, 1)):
    call = calls.describe(problem, abi.FORWARD)
    call.k = call.v = (None, *strides)
    return library.attn_sm90_workspace_bytes_8bit(call)


def test_the_workspace_is_a_third_of_the_inputs(built_library):
    for problem in video().problem, blocks(1200).problem:
        inputs = 3 * problem.args.q.nbytes
        assert 0.33 < workspace(built_library, problem) / inputs < 0.35
        assert workspace(built_library, problem, (0, 0, 1)) / inputs < 0.04


def test_python_and_the_library_agree_on_the_padding(built_library):
    rng = Random(0)
    for _ in range(60):
        tile = [rng.choice((1, 3, 4, 8, 13)) for _ in range(3)]
        counts, order = [rng.randint(1, 5) for _ in range(3)], rng.choice(("raster", "tile"))
        cuts = [rng.randrange(side) * (order == "raster") for side in tile]
        canvas = [n * side - cut for n, side, cut in zip(counts, tile, cuts, strict=True)]
        window = [rng.choice((1, 3, n)) for n in counts]
        problem = video(canvas=canvas, tile=tile, window=window, order=order).problem
        # What the further planes add, when each head has keys of its own.
        plane = (
            workspace(built_library, problem) - workspace(built_library, problem, (0, 0, 1))
        ) / 15
        units = eight_bit.stored_tokens(problem.args) // 64
        assert plane == pytest.approx(units * 16416 + -(-units // 16) * 3584 + 1536, abs=64)
