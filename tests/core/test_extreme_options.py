"""Options far beyond the size of the data are right or declined, and cost no more than the data."""

import contextlib
import functools

import pytest
import torch
from helpers import OPS, REFERENCE, LargestTensor, backend, kernel, leaves, sample

import attn_dispatch as ad
from attn_dispatch.ops import block_sparse, sliding_chunk_2d
from attn_dispatch.testing import Maker, dense
from attn_dispatch.testing.cases.floyd import operands
from attn_dispatch.testing.cases.sliding_chunk_2d import image

HUGE = 2**31 - 1
MAKE = Maker(torch.float32, "cpu")


@contextlib.contextmanager
def watching(op):
    """Yields a LargestTensor that sees into the op's reference kernels, which a mode does not."""

    def run(direction, *call):
        with largest:
            REFERENCE[op, direction].run(*call)

    kernels = [kernel(op, d, run=functools.partial(run, d)) for d in ("forward", "backward")]
    with backend("watched", *kernels), LargestTensor() as largest:
        yield largest


def train(op, call):
    out = ad.call(op, **call)
    return out, *torch.autograd.grad(out.sum(), leaves(call))


@pytest.mark.parametrize("mode", ["chunk", "exact"])
@pytest.mark.parametrize("window", [300, HUGE])
def test_a_window_past_the_grid_is_dense_attention(mode, window):
    call = image(MAKE, (4, 4), window, mode, num_global=1, biases=["global_bias"])
    call["global_bias"].requires_grad_()
    bias = torch.zeros(17, 17)
    bias[1:, 0] = call["global_bias"].detach()
    expected = torch.nn.functional.scaled_dot_product_attention(*map(call.get, "qkv"), bias)
    with watching("sliding_chunk_2d") as largest:
        torch.testing.assert_close(train("sliding_chunk_2d", call)[0], expected)
        torch.testing.assert_close(dense("sliding_chunk_2d", **call)[0], expected)
    assert largest.elements <= call["q"].numel()
    assert sliding_chunk_2d.flops(sliding_chunk_2d.normalize(**call)) == 4 * 64 * 17 * 17


@pytest.mark.parametrize("expanded", [False, True])
def test_the_bias_table_follows_the_grid(expanded):
    call = image(MAKE, (1, 200), 500, num_global=1, biases=["global_bias"], head_size=4)
    if expanded:
        call["rel_bias"] = torch.zeros(()).expand(1, 1999, 1999)
    call["q"].requires_grad_()
    with watching("sliding_chunk_2d") as largest:
        torch.testing.assert_close(
            train("sliding_chunk_2d", call)[0], dense("sliding_chunk_2d", **call)[0]
        )
    assert largest.elements <= 201 * 201


def test_the_whole_table_and_the_cropped_one_give_the_same_biases():
    call = image(MAKE, (2, 9), 4, num_global=2, biases=["rel_bias", "global_bias"])
    args, tokens = sliding_chunk_2d.normalize(**call), torch.arange(20)
    tables, biases = [], []
    for cropped in (False, True):
        tables.append(sliding_chunk_2d.bias_table(args, torch.float32, cropped=cropped)[0])
        index = sliding_chunk_2d.bias_index(args, tokens[:, None], tokens, cropped=cropped)
        biases.append(tables[-1][index])
    assert [len(table) for table in tables] == [15 * 15 + 3, 3 * 15 + 3]
    assert torch.equal(*biases)


@pytest.mark.parametrize(
    ("grid", "mode"), [((7, 11), "chunk"), ((7, 11), "exact"), ((9, 12), "cyclic")]
)
def test_chunk_flops_count_the_visible_pairs_without_listing_them(grid, mode):
    args = sliding_chunk_2d.normalize(**image(MAKE, grid, 3, mode, num_global=2))
    pairs = sliding_chunk_2d.visible(args, torch.arange(args.q.shape[2])).sum()
    with LargestTensor() as largest:
        assert sliding_chunk_2d.flops(args) == 4 * 64 * pairs
    assert largest.elements <= max(grid)


def test_an_expanded_block_mask_is_not_written_out():
    length = 3000
    chosen = torch.arange(length) == 5
    call = MAKE.qkv(1, 2, length, 4) | {"block_mask": chosen.expand(1, 2, length, -1)}
    call["block_size"] = 1
    with watching("block_sparse") as largest:
        out = ad.call("block_sparse", **call)
        assert block_sparse.flops(block_sparse.normalize(**call)) == 4 * 4 * 2 * length
    torch.testing.assert_close(out, call["v"][:, :, 5:6].expand_as(out))
    assert largest.elements <= 2**20


def test_expanded_keys_of_a_thin_floyd_are_not_written_out():
    call = operands(Maker(torch.float16, "cpu"), 1, 1, 1, 1, 256)
    call["q"] = call["q"].repeat(1, 1, 2000, 1, 1)
    call |= {name: call[name].expand(1, 1, 2000, -1, -1) for name in ("k_ij", "v_ij")}
    with watching("floyd") as largest:
        out = ad.floyd(**call)
    torch.testing.assert_close(out, out[:, :, :1].expand_as(out))
    assert largest.elements <= 2**22


@pytest.mark.parametrize(
    ("op", "option"),
    [(op, {"scale": scale}) for op in OPS for scale in (1e38, -1e200)]
    + [("floyd", {"softcap": softcap}) for softcap in (1e-50, 3e38, 1e200)],
    ids=str,
)
def test_floats_that_fp32_cannot_work_with(op, option):
    call = sample(op, grad=True) | option
    exact = sample(op, dtype=torch.float64, grad=True) | option
    out, *grads = train(op, call)
    expected = dense(op, **exact)[0]
    torch.testing.assert_close(out, expected.float())
    expected_grads = torch.autograd.grad(expected.sum(), leaves(exact))
    torch.testing.assert_close(grads, [grad.float() for grad in expected_grads])

    meta = {name: v.half() if name[0] in "qkv" else v for name, v in call.items()}
    for device in ("a100", "910b"):
        assert ad.explain(op, **meta, device=device).backend == "reference"


def test_a_scale_that_overflows_fp64_scores_is_declined():
    with pytest.raises(ad.NoBackendError, match=r"`scale` is 1e\+308, which overflows fp64"):
        ad.call("split_k", **sample("split_k"), scale=1e308)
