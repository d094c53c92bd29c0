import math

import pytest
import torch
from helpers import OPS, backend, kernel, leaves, sample
from torch.utils.checkpoint import checkpoint

import attn_dispatch as ad
from attn_dispatch._contract.tensors import dense_strides
from attn_dispatch.testing import dense

RICH = {
    "floyd": "everything",
    "block_sparse": "short_blocks_24",
    "sliding_tile": "ragged_raster",
    "sliding_chunk_2d": "biases",
    "split_k": "paged_causal",
}


@pytest.mark.parametrize("function", [ad.call, dense], ids=["call", "dense"])
@pytest.mark.parametrize("op", OPS)
def test_gradcheck(op, function):
    call = sample(op, RICH[op], torch.float64)
    names = [n for n, v in call.items() if torch.is_tensor(v) and v.is_floating_point()]
    options = {"return_lse": True}

    def run(*tensors):
        torch.manual_seed(0)
        out, lse = function(op, **(call | dict(zip(names, tensors, strict=True))), **options)
        return out, lse.masked_fill(lse == -math.inf, 0)

    inputs = [call[name].double().nan_to_num(0, 0, -30).requires_grad_() for name in names]
    assert torch.autograd.gradcheck(run, inputs, fast_mode=True)


@pytest.mark.parametrize("op", OPS)
def test_backward_equals_autograd(op):
    call = sample(op, RICH[op], grad=True)
    call.pop("dropout_p", None)
    out, lse = ad.call(op, **call, return_lse=True)
    upstream = torch.randn_like(out), torch.randn_like(lse)
    wanted = torch.autograd.grad((out, lse), leaves(call), upstream)
    grads = ad.backward(op, upstream[0], **call, out=out, lse=lse, grad_lse=upstream[1])
    torch.testing.assert_close(grads, wanted, rtol=0, atol=0)
    assert not any(grad.requires_grad for grad in grads)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lse": torch.zeros(1, 2, 5)}, r"`lse` is \[1, 2, 5\].*expected \[1, 2, 5, 7\]"),
        ({"lse": torch.zeros(1, 2, 5, 7).half()}, "`lse` is.*float16.*float32"),
        ({"out": None}, "`out` is of type NoneType"),
        ({"dropout_p": 0.1}, "Only autograd keeps"),
        ({"q": torch.zeros(3)}, "`q` has shape"),
        ({"q": None}, "`q` is of type NoneType"),
    ],
)
def test_backward_refuses_bad_input(changes, message):
    call = sample("floyd")
    out, lse = ad.floyd(**call, return_lse=True)
    with pytest.raises(ad.InvalidInputError, match=message):
        ad.backward("floyd", out, **(call | {"out": out, "lse": lse} | changes))


def test_merged_halves_equal_the_whole_with_gradients_and_empty_parts():
    q, k, v = sample("split_k", dtype=torch.float64, grad=True).values()
    lens = torch.tensor([120, 0])
    halves = [
        ad.split_k(
            q, k[:, :, a:b], v[:, :, a:b], kv_lens=(lens - a).clamp(0, b - a), return_lse=True
        )
        for a, b in ((0, 70), (70, 130), (130, 150))
    ]
    merged = ad.merge(*zip(*halves, strict=True))
    whole = ad.split_k(q, k, v, kv_lens=lens, return_lse=True)
    upstream = [torch.randn_like(t) for t in whole]
    torch.testing.assert_close(merged, whole)
    grads = (torch.autograd.grad(result, (q, k, v), upstream) for result in (merged, whole))
    torch.testing.assert_close(*grads)


def test_merge_refuses_parts_that_do_not_match():
    out, lse = torch.zeros(2, 3), torch.zeros(2)
    for outs, lses in [
        ([], []),
        ([out], [lse, lse]),
        ([out], [out]),
        ([out, out.half()], [lse] * 2),
        (out, lse),
        ([out.to(torch.float8_e4m3fn)], [lse]),
    ]:
        with pytest.raises(ad.InvalidInputError):
            ad.merge(outs, lses)


def test_only_the_lse_may_be_used():
    call = sample("block_sparse", grad=True)
    lses = ad.block_sparse(**call, return_lse=True)[1], dense("block_sparse", **call)[1]
    torch.testing.assert_close(*(torch.autograd.grad(lse.sum(), call["k"]) for lse in lses))


def test_stats_carry_no_gradient():
    out, row_max, row_sum = ad.floyd(**sample("floyd", grad=True), return_stats=True)
    assert (out.requires_grad, row_max.requires_grad, row_sum.requires_grad) == (True, False, False)
    out.sum().backward()


def test_a_second_derivative_is_an_error_even_when_the_upstream_gradient_is_constant():
    call = sample("floyd", grad=True)
    (grad,) = torch.autograd.grad(ad.floyd(**call).sum(), call["q"], create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivatives"):
        (grad.square().sum() + call["q"].sum()).backward()


def test_transforms_and_forward_mode_are_errors():
    q, k, v = sample("split_k").values()
    ad.split_k(q, k, v)
    with pytest.raises(NotImplementedError, match=r"torch\.func"):
        torch.vmap(lambda q: ad.split_k(q, k, v))(q[None])
    forward_ad = torch.autograd.forward_ad
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        ad.split_k(forward_ad.make_dual(q, q), k, v)


def test_lengths_changed_before_the_backward_are_noticed():
    call = sample("split_k", "left_padding", grad=True)
    out = ad.split_k(**call)
    call["kv_lens"] -= 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@pytest.mark.parametrize("reentrant", [True, False])
def test_dropout_survives_checkpointing_and_follows_the_seed(reentrant):
    def grad(seed, wrap):
        inputs = list(sample("floyd", grad=True).values())
        torch.manual_seed(seed)
        wrap(lambda *t: ad.floyd(*t, dropout_p=0.4), *inputs).square().sum().backward()
        return inputs[0].grad

    plain = grad(1, lambda function, *inputs: function(*inputs))
    assert torch.equal(plain, grad(1, lambda *call: checkpoint(*call, use_reentrant=reentrant)))
    assert not torch.equal(plain, grad(2, lambda function, *inputs: function(*inputs)))


def test_autocast_acts_as_on_sdpa_and_does_not_reach_kernels():
    q, k, v = sample("split_k", grad=True).values()
    wanted = ad.split_k(q.bfloat16(), k.bfloat16(), v.bfloat16())
    (wanted_grad,) = torch.autograd.grad(wanted.sum(), q)
    assert ad.split_k(q, k, v).dtype == torch.float32
    with torch.autocast("cpu", torch.bfloat16):
        out = ad.split_k(q, k, v)
        assert torch.equal(out, wanted)
        assert torch.equal(ad.split_k(q, k.bfloat16(), v), wanted)
        assert torch.equal(torch.autograd.grad(out.sum(), q)[0], wanted_grad)
        assert ad.split_k(q.double(), k.double(), v.double()).dtype == torch.float64
        assert ad.explain("split_k", q, k, v).problem.dtype == torch.bfloat16
        assert torch.is_autocast_enabled("cpu")


@pytest.mark.parametrize(
    ("like", "strides"),
    [
        (torch.empty(2, 3, 5, 7), (105, 35, 7, 1)),
        (torch.empty(2, 5, 3, 7).transpose(1, 2), (105, 7, 21, 1)),
        (torch.empty(2, 5, 3, 70)[..., :7].transpose(1, 2), (105, 7, 21, 1)),
        (torch.empty(2, 3, 7, 5).mT, (105, 35, 7, 1)),
        (torch.empty(2, 1, 5, 7).expand(2, 3, 5, 7), (105, 35, 7, 1)),
        (torch.empty(5, 3, 7).transpose(0, 1).expand(2, 3, 5, 7), (105, 7, 21, 1)),
    ],
)
def test_outputs_and_gradients_are_dense_in_the_memory_order_of_the_input(like, strides):
    q = like.detach().requires_grad_()
    assert dense_strides(q) == strides
    out = ad.split_k(q, q.detach(), q.detach())
    assert out.stride() == torch.autograd.grad(out.sum(), q)[0].stride() == strides


EMPTY = {
    "floyd no pivots": (
        "floyd",
        [(1, 2, 3, 4, 8), *[(1, 2, 3, 0, 8)] * 2, *[(1, 2, 0, 4, 8)] * 2],
        {},
    ),
    "floyd no rows": (
        "floyd",
        [(1, 2, 0, 4, 8), *[(1, 2, 0, 5, 8)] * 2, *[(1, 2, 5, 4, 8)] * 2],
        {},
    ),
    "no keys": (
        "block_sparse",
        [(1, 2, 5, 8), *[(1, 2, 0, 8)] * 2],
        {"block_mask": torch.ones(1, 1, 0).bool()},
    ),
    "no batch": ("sliding_chunk_2d", [(0, 2, 4, 8)] * 3, {"grid": (2, 2), "window": 1}),
    "no heads": (
        "sliding_tile",
        [(1, 0, 1, 8)] * 3,
        {"order": "tile", **dict.fromkeys(("canvas", "tile", "window"), (1, 1, 1))},
    ),
    "no queries": ("split_k", [(2, 2, 0, 8), *[(2, 1, 9, 8)] * 2], {}),
    "no pages": (
        "split_k",
        [(2, 2, 1, 8), *[(3, 1, 4, 8)] * 2],
        {"page_table": torch.ones(2, 0).int()},
    ),
}


@pytest.mark.parametrize(("op", "shapes", "options"), EMPTY.values(), ids=EMPTY)
def test_zero_size_tensors_work_and_reach_no_kernel(op, shapes, options):
    log, tensors = [], [torch.randn(shape, requires_grad=True) for shape in shapes]
    with backend("spy", kernel(op, log=log), kernel(op, "backward", log=log)):
        out, lse = ad.call(op, *tensors, **options, return_lse=True)
        grads = torch.autograd.grad(out.sum(), tensors)
    torch.testing.assert_close(out, torch.zeros(shapes[0]))
    torch.testing.assert_close(lse, torch.full(shapes[0][:-1], -math.inf))
    torch.testing.assert_close(grads, [torch.zeros(shape) for shape in shapes])
    assert log == []


def test_meta_tensors_give_shapes():
    call = sample("split_k", "left_padding", device="meta")
    out, lse = ad.split_k(**call, return_lse=True)
    assert (out.shape, out.is_meta, lse.shape) == (call["q"].shape, True, call["q"].shape[:-1])


def test_a_backward_is_told_the_strides_that_saved_tensor_hooks_give_back():
    seen = []
    spy = kernel("split_k", "backward", run=lambda problem, args, *_: seen.append((problem, args)))
    q, k, v = sample("split_k").values()
    k = k.mT.contiguous().mT.requires_grad_()
    with backend("spy", spy):
        for hook in (torch.Tensor.detach, torch.Tensor.contiguous) * 2:
            with torch.autograd.graph.saved_tensors_hooks(hook, lambda tensor: tensor):
                ad.split_k(q, k, v).sum().backward()
    assert [problem.args.k.stride() for problem, _ in seen] == [args.k.stride() for _, args in seen]
    assert seen[0][0].memo is seen[2][0].memo is not seen[1][0].memo
