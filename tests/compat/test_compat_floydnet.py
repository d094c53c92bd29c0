import copy
import functools
import importlib.util
import math
import sys
import types

import pytest
import torch
from torch.testing import assert_close

import attn_dispatch as ad
from attn_dispatch.compat.floydnet import padded_pivotal_attention, patch, pivotal_attention

floydnet = pytest.importorskip("floydnet")

B, H, ROWS, COLUMNS, PIVOTS, D = 2, 2, 4, 5, 6, 8


def inputs(dtype=torch.float64, pivots=PIVOTS):
    """In FloydNet's order."""
    q, ij, jk = (ROWS, COLUMNS), (ROWS, pivots), (pivots, COLUMNS)
    return [torch.randn(B, H, *pair, D, dtype=dtype) for pair in (q, ij, jk, ij, jk)]


def dropped(*shape):
    """A random mask whose first row is fully masked, if it has several."""
    mask = torch.rand(shape) < 0.4
    mask[..., 0] = False
    if len(shape) > 1:
        mask[(0,) * (len(shape) - 1)] = True
    return mask


def padding(sizes, device="cpu"):
    """`[B,1,N,1,N]`, True for a pair that is not in the graph."""
    absent = torch.arange(max(sizes), device=device) >= torch.tensor(sizes, device=device)[:, None]
    return (absent[:, :, None] | absent[:, None, :])[:, None, :, None, :]


def test_signature(signature_of):
    assert signature_of(pivotal_attention) == signature_of(floydnet.pivotal_attention)
    assert signature_of(padded_pivotal_attention) == signature_of(pivotal_attention)


@pytest.mark.parametrize("options", [{}, {"scale": 0.7, "softmax_cap": 1.5}, {"softmax_cap": 0}])
@pytest.mark.parametrize(
    "shape",
    [None, (PIVOTS,), (B, 1, ROWS, 1, PIVOTS), (B, H, ROWS, COLUMNS, PIVOTS), (COLUMNS, 1)],
)
def test_equals_the_original(shape, options, with_gradients):
    tensors, mask = inputs(), shape and dropped(*shape)
    assert_close(
        with_gradients(pivotal_attention, tensors, mask, **options),
        with_gradients(floydnet.pivotal_attention, tensors, mask, **options),
    )


@pytest.mark.parametrize("shape", [(H, 1, COLUMNS, PIVOTS), (B, 1, ROWS, 1, PIVOTS)])
def test_a_float_mask_is_added_and_gets_its_gradient(shape, with_gradients):
    bias = torch.randn(shape, dtype=torch.float64)
    bias[..., 1], bias[..., 2] = -math.inf, -1e9
    tensors = [*inputs(), bias]
    assert_close(
        with_gradients(pivotal_attention, tensors, softmax_cap=2.0),
        with_gradients(floydnet.pivotal_attention, tensors, softmax_cap=2.0),
    )


@pytest.mark.parametrize("fill", [-1e9, torch.finfo(torch.float32).min])
def test_a_large_additive_mask_acts_as_the_boolean_one(fill, with_gradients):
    tensors, mask = inputs(torch.float32), dropped(B, 1, ROWS, 1, PIVOTS)
    ours = with_gradients(pivotal_attention, tensors, mask * fill)
    assert_close(ours, with_gradients(floydnet.pivotal_attention, tensors, mask))
    # The original sends queries and keys a gradient from a row whose output they do not affect.
    theirs = with_gradients(floydnet.pivotal_attention, tensors, mask * fill)
    assert_close([ours[0], *ours[4:]], [theirs[0], *theirs[4:]])


@pytest.mark.parametrize(("dtype", "fill"), [(torch.float32, -1e4), (torch.float64, -1e9)])
def test_a_shift_that_leaves_the_scores_their_digits_changes_nothing(dtype, fill, with_gradients):
    tensors = inputs(dtype)
    assert_close(
        with_gradients(pivotal_attention, tensors, torch.full((PIVOTS,), fill, dtype=dtype)),
        with_gradients(floydnet.pivotal_attention, tensors),
    )


def test_a_row_of_minus_infinity_gives_zero(with_gradients):
    results = with_gradients(pivotal_attention, inputs(), torch.full((PIVOTS,), -math.inf))
    assert all(result.count_nonzero() == 0 for result in results)


@pytest.mark.parametrize("dtype", [torch.bool, torch.float64])
def test_no_pivots(dtype):
    tensors, mask = inputs(pivots=0), torch.zeros(0, dtype=dtype)
    assert_close(pivotal_attention(*tensors, mask), floydnet.pivotal_attention(*tensors, mask))


def test_dropout_reaches_fully_masked_rows():
    q, k_ij, k_jk, v_ij, v_jk = inputs(pivots=200)
    ones, zeros = torch.ones_like(v_ij), torch.zeros_like(v_jk)
    out = pivotal_attention(q, k_ij, k_jk, ones, zeros, torch.tensor([True]), 0.25)
    kept = out[..., 0] * 200 * 0.75
    assert_close(kept, kept.round())
    assert kept.mean() == pytest.approx(150, abs=3)
    assert kept.std() == pytest.approx(math.sqrt(200 * 0.25 * 0.75), rel=0.3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"attn_mask": torch.tensor([True]), "inf": 5.0}, "`inf` is 5"),
        ({"attn_mask": torch.zeros(PIVOTS, COLUMNS)}, "`attn_mask` has shape"),
        ({"attn_mask": torch.zeros(1, 1, 1, 1, 1, 1)}, "`attn_mask` has shape"),
        ({"dropout": 1.5}, "dropout"),
    ],
)
def test_refuses(options, message):
    with pytest.raises(ad.InvalidInputError, match=message):
        pivotal_attention(*inputs(), **options)


@pytest.mark.parametrize("additive", [False, True])
def test_compiles_for_any_size(additive, compiled, with_gradients):
    function = compiled(pivotal_attention, dynamic=True)
    for pivots in (3, 7):
        tensors, mask = inputs(torch.float32, pivots), dropped(B, 1, ROWS, 1, pivots)
        mask = mask * -1e9 if additive else mask
        expected = with_gradients(pivotal_attention, tensors, mask)
        assert_close(with_gradients(function, tensors, mask), expected)


def test_a_block_trains_to_the_same_losses(device):
    x, target = torch.randn(2, 3, 20, 20, 64, device=device)
    mask = padding([20, 13, 7], device)
    start = floydnet.PivotalAttentionBlock(64, 2).to(device)
    torch.nn.init.normal_(start.c_proj.weight, std=0.3)

    def losses():
        block = copy.deepcopy(start)
        optimizer = torch.optim.SGD(block.parameters(), 0.5)
        for _ in range(8):
            loss = (block(x, mask) - target).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            yield loss.item()

    theirs = list(losses())
    with patch():
        assert list(losses()) == pytest.approx(theirs, rel=1e-5)
    assert theirs[-1] < 0.9 * theirs[0]


def test_patch_reaches_every_holder_and_is_undone(monkeypatch):
    theirs = floydnet.pivotal_attention
    user, stranger = types.ModuleType("user"), types.ModuleType("stranger")
    user.pivotal_attention = user.original = theirs
    stranger.pivotal_attention = print
    for module in (user, stranger):
        monkeypatch.setitem(sys.modules, module.__name__, module)

    def held():
        return {
            m.pivotal_attention for m in (floydnet, floydnet.functional, floydnet.transformer, user)
        }

    with patch() as outer:
        assert held() == {pivotal_attention}
        assert (user.original, stranger.pivotal_attention) == (theirs, print)
        with patch(skip_padding=True):
            assert held() == {padded_pivotal_attention}
            assert pivotal_attention is not padded_pivotal_attention  # As this module imported it.
        assert held() == {pivotal_attention}
        outer.remove()
        assert held() == {theirs}
    assert held() == {theirs}

    first, second = patch(skip_padding=True), patch()
    assert held() == {pivotal_attention}
    first.remove()
    assert held() == {pivotal_attention}
    second.remove()
    assert held() == {theirs}


def test_patch_leaves_other_functions_of_that_name_and_lazy_modules_alone(monkeypatch, tmp_path):
    @functools.wraps(floydnet.pivotal_attention)
    def doubled(*args):
        return 2 * doubled.__wrapped__(*args)

    (tmp_path / "lazy.py").write_text("raise AssertionError('loaded')")
    spec = importlib.util.spec_from_file_location("lazy", tmp_path / "lazy.py")
    spec.loader = importlib.util.LazyLoader(spec.loader)
    lazy, user = importlib.util.module_from_spec(spec), types.ModuleType("user")
    spec.loader.exec_module(lazy)
    for name, module in (("lazy", lazy), ("user", user), ("blocked", None)):
        monkeypatch.setitem(sys.modules, name, module)
    for own in (doubled, floydnet.pivotal_attention3):
        user.pivotal_attention = own
        with patch():
            assert user.pivotal_attention is own


@pytest.mark.parametrize("pivots_only", [False, True])
def test_skipping_padding_leaves_real_pairs_and_their_gradients_as_they_were(pivots_only):
    mask = padding([9, 4, 1])
    real = ~mask[:, 0, :, 0, :, None]
    mask = mask[:, :, :1] if pivots_only else mask
    blocks = [floydnet.PivotalAttentionBlock(16, 2).double() for _ in range(2)]
    for block in blocks:
        for weight in (block.c_proj.weight, block.c_mix.weight):
            torch.nn.init.normal_(weight, std=0.3)
    x = torch.randn(3, 9, 9, 16, dtype=torch.float64, requires_grad=True)

    def results():
        out = blocks[1](blocks[0](x, mask), mask) * real
        return out, torch.autograd.grad(out.square().sum(), [x, *blocks[0].parameters()])

    theirs = results()
    with patch(skip_padding=True):
        assert_close(results(), theirs)


def test_skipped_padding_may_hold_nan_and_compiles(compiled):
    mask = padding([5, 2])
    absent = mask[:, :, :, 0, :, None]
    tensors = [torch.randn(B, H, 5, 5, D) for _ in range(5)]
    expected = floydnet.pivotal_attention(*tensors, mask).masked_fill(absent, 0)
    spoiled = [tensor.masked_fill(absent, math.nan) for tensor in tensors]
    assert_close(compiled(padded_pivotal_attention)(*spoiled, mask), expected)
    with pytest.raises(ad.InvalidInputError, match="expected I = K = J"):
        padded_pivotal_attention(*inputs(), dropped(PIVOTS))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_call_reproduces_floydnet_on_a_padded_batch_of_slices(device, dtype, with_gradients):
    heads, size, sizes = 2, 64, [37, 20, 29]
    projection = torch.randn(3, 37, 37, 5 * heads * size, device=device).to(dtype)
    mask = padding(sizes, device)
    real_rows = ~mask.all(-1, keepdim=True)

    def slices(projection):
        return projection.unflatten(-1, (5, heads, size)).permute(3, 0, 4, 1, 2, 5)

    def theirs(projection):
        return floydnet.pivotal_attention(*slices(projection), mask) * real_rows

    def ours(projection):
        q, k_ij, k_jk, v_ij, v_jk = slices(projection)
        call = ("floyd", q, k_ij, v_ij, k_jk, v_jk)
        options = {"mask": ~mask, "scale": (2 * size) ** -0.5}
        choice = ad.explain(*call, **options)
        best = {"triton", "sm90"} if device == "cuda" else {"reference"}
        assert {choice.backend, choice.backward_backend} <= best
        return ad.call(*call, **options)

    def results(function, projection):
        out, gradient = with_gradients(function, [projection])
        return [out.double(), *slices(gradient.double())]

    exact = results(theirs, projection.double())
    compared = zip(results(ours, projection), results(theirs, projection), exact, strict=True)
    for result, plain, truth in compared:
        allowed = 2 * (plain - truth).abs().max() + 2 * torch.finfo(dtype).eps * truth.abs().max()
        assert (result - truth).abs().max() <= allowed
