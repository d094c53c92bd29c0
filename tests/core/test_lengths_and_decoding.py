"""floyd's `lengths` and split_k's options: their meaning, their errors, and every way to call."""

import math

import numpy as np
import pytest
import torch
from helpers import backend, kernel, leaves, sample
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import attn_dispatch as ad
from attn_dispatch._runtime.arguments import kernel_args
from attn_dispatch._runtime.traced import forward_arguments
from attn_dispatch.ops import floyd, split_k
from attn_dispatch.testing import Maker, dense
from attn_dispatch.testing.cases.floyd import NAMES, operands, with_lengths
from attn_dispatch_reference import split_k_chunks

FP8 = torch.float8_e4m3fn
CALLS = [("floyd", "lengths"), ("split_k", "everything"), ("split_k", "everything_fp8")]


@pytest.fixture
def make():
    return Maker(torch.float64, "cpu")


def test_each_graph_equals_itself_without_padding(make):
    lengths = [2, 0, 4, 6]
    call = operands(make, 4, 2, 3, 6, 5, 4) | {"bias": make.randn(4, 2, 3, 6, 5)}
    call = with_lengths(call, make.ints(lengths))
    for out, lse in (dense("floyd", **call), ad.floyd(**call, return_lse=True)):
        for row, n in enumerate(lengths):
            cut = [call[name][row, None, :, :n, :n] for name in NAMES]
            alone = ad.floyd(*cut, bias=call["bias"][row, :, :n, :n, :n], return_lse=True)
            for got, part, elsewhere in zip((out, lse), alone, (0, -math.inf), strict=True):
                wanted = torch.full_like(got[row], elsewhere)
                wanted[:, :n, :n] = part[0]
                assert_close(got[row], wanted)


def test_lengths_leave_the_dropout_pattern_as_it_is(make):
    call, real = operands(make, 2, 2, 5, 5, 5, 4), torch.arange(5) < make.ints([[3], [5]])
    mask = real[:, None, :, None, None] & real[:, None, None, :, None] & real[:, None, None, None]
    results = []
    for padding in ({"lengths": [3, 5]}, {"mask": mask}):
        torch.manual_seed(1)
        results.append(ad.floyd(**call, **padding, dropout_p=0.5))
    assert_close(*results)


def test_lengths_on_a_device_are_clamped(make):
    args = kernel_args("floyd", operands(make, 2, 1, 3, 4, 5, 4) | {"lengths": [0, 5]})
    wild = args._replace(lengths=make.ints([-7, 2**31 - 1]))
    assert_close(floyd.dense(wild), floyd.dense(args))
    assert floyd.flops(wild) == floyd.flops(args) == 8 * 4 * (3 * 4 * 5)


def test_decoding_equals_a_literal_loop(make):
    q, sinks, bias = make.randn(2, 4, 3, 5), make.randn(4), make.randn(2, 4, 3, 9)
    k, v = make.randn(2, 2, 9, 5).to(FP8), make.randn(2, 2, 9, 7).to(FP8)
    k_scale, lens, starts = torch.tensor([0.5, 3.0]), [9, 4], [0, 3]
    out, lse = q.new_zeros(2, 4, 3, 7), q.new_zeros(2, 4, 3)
    for b, h, i in torch.cartesian_prod(*map(torch.arange, lse.shape)).tolist():
        own, total = lens[b] - 3 + i, sinks[h].exp()
        for j in range(max(starts[b], own - 3), own + 1):
            score = 0.3 * q[b, h, i] @ (k[b, h // 2, j].double() * k_scale[h // 2])
            weight = (2 * torch.tanh(score / 2) + bias[b, h, i, j]).exp()
            out[b, h, i] += weight * v[b, h // 2, j].double() * -1.5
            total = total + weight
        out[b, h, i], lse[b, h, i] = out[b, h, i] / total, total.log()
    options = {"kv_lens": lens, "kv_starts": starts, "window": 4, "softcap": 2.0, "scale": 0.3}
    options |= {"bias": bias, "sinks": sinks, "k_scale": k_scale, "v_scale": -1.5}
    assert_close(dense("split_k", q, k, v, **options), (out, lse))
    assert_close(ad.split_k(q, k, v, **options, return_lse=True), (out, lse))


def decoding(**changes):
    return Maker(torch.float32, "cpu").qkv(2, 4, 3, 8, kv_heads=2, kv_length=10) | changes


def stored(dtype=FP8):
    return {name: decoding()[name].to(dtype) for name in "kv"}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"window": 4, "causal": False}, "`window` came with `causal=False`"),
        ({"window": 0}, "`window` is 0; expected an integer of at least 1"),
        ({"window": (4, 0)}, "`window` is"),
        ({"softcap": 0}, "`softcap` is 0.0; expected a positive"),
        ({"bias": torch.zeros(3, 9)}, r"`bias` has shape .* = \[2, 4, 3, 10\]"),
        ({"bias": torch.zeros(10, dtype=torch.bool)}, "`bias` has dtype torch.bool"),
        ({"sinks": torch.zeros(2)}, r"`sinks` has shape \[2\]; expected \[H\] = \[4\]"),
        ({"k_scale": 2.0}, "`k_scale` came with a cache in torch.float32"),
        ({"v_scale": torch.ones(2)}, "`v_scale` came with a cache in torch.float32"),
        (stored(torch.float8_e5m2), "`k` has dtype torch.float8_e5m2; .*or torch.float8_e4m3fn"),
        (stored(torch.int8), "`k` has dtype torch.int8"),
        ({"k": stored()["k"]}, "in fp8 together"),
        ({"v": stored()["v"]}, "in fp8 together"),
        (stored() | {"q": decoding()["q"].to(FP8)}, "`q` has dtype torch.float8_e4m3fn"),
        (stored() | {"k_scale": torch.ones(4)}, r"expected \[\] or \[Hkv\] = \[2\]"),
        (stored() | {"k_scale": torch.ones(2, dtype=torch.int32)}, "`k_scale` has dtype"),
        (stored() | {"k_scale": [1.0, 2.0]}, "expected a number or a tensor"),
        (stored() | {"k_scale": True}, "`k_scale` is True"),
        (stored() | {"v_scale": math.inf}, "`v_scale` is inf"),
        (stored() | {"v_scale": np.float32("inf")}, "expected a finite"),
        (stored() | {"v_scale": 10**400}, "expected a finite"),
        (stored() | {"v_scale": torch.ones(2, requires_grad=True)}, "`v_scale` requires a grad"),
        (stored() | {"k": stored()["k"].requires_grad_()}, "`k` requires a gradient"),
        ({"v": torch.zeros(2, 2, 9, 8)}, "`v` has shape"),
        ({"v": torch.zeros(2, 2, 10, 0)}, "head size of at least 1"),
    ],
)
def test_bad_decoding_options(changes, message):
    with pytest.raises(ad.InvalidInputError, match=message):
        ad.split_k(**decoding(**changes))


@pytest.mark.parametrize(
    ("lengths", "message"),
    [
        ([1, 6], "holds 6; expected values from 0 to 5"),
        (torch.tensor([-1, 2]), "holds -1"),
        ([1], "one node count per graph"),
        (3, "one node count per graph"),
        (torch.ones(2), "an integer dtype"),
    ],
)
def test_bad_lengths(make, lengths, message):
    with pytest.raises(ad.InvalidInputError, match=message):
        ad.floyd(**operands(make, 2, 1, 3, 4, 5, 4), lengths=lengths)


def test_only_pages_inside_the_window_must_be_mapped():
    call = decoding(page_table=torch.tensor([[-1, 0], [9, 1]]))
    assert ad.split_k(**call, window=8).isfinite().all()
    with pytest.raises(ad.InvalidInputError, match="`page_table` holds -1"):
        ad.split_k(**call, window=9)


@pytest.mark.parametrize("changes", [stored(), {"v": torch.zeros(2, 2, 10, 3)}])
def test_a_kernel_that_does_not_list_a_trait_is_passed_over(changes):
    with backend("old", kernel("split_k", options={"causal", "return_lse"})):
        assert ad.explain("split_k", **decoding()).backend == "old"
        assert ad.explain("split_k", **decoding(**changes)).backend == "reference"


def test_kernels_get_scales_as_floats_or_flat_fp32_tensors():
    given = {"k_scale": torch.tensor(0.5, dtype=torch.bfloat16), "v_scale": 2}
    args = kernel_args("split_k", decoding(**stored(), **given))
    assert_close(args.k_scale, torch.tensor([0.5]))
    assert type(args.v_scale) is float
    own = torch.ones(2)
    assert kernel_args("split_k", decoding(**stored(), k_scale=own)).k_scale is own


def test_without_keys_the_lse_is_the_sink():
    sinks = torch.tensor([1.0, -2.0, -math.inf, 0.0], requires_grad=True)
    call = decoding(k=torch.zeros(2, 2, 0, 8), v=torch.zeros(2, 2, 0, 5), sinks=sinks)
    out, lse = ad.split_k(**call, return_lse=True)
    assert_close((out, lse), (torch.zeros(2, 4, 3, 5), sinks[:, None].expand(2, 4, 3)))
    assert torch.autograd.grad(lse, sinks, torch.ones_like(lse))[0].tolist() == [6, 6, 0, 6]


def test_parts_merge_if_one_of_them_has_the_sinks():
    call = decoding(v=torch.randn(2, 2, 10, 5), causal=False, return_lse=True)
    sinks = torch.randn(4)
    halves = [
        ad.split_k(**call, kv_lens=[4, 0], sinks=sinks),
        ad.split_k(**call, kv_starts=[4, 0]),
    ]
    assert_close(ad.merge(*zip(*halves, strict=True)), ad.split_k(**call, sinks=sinks))


@pytest.mark.parametrize("keys", [0, 4])
def test_the_part_with_the_sinks_gives_their_whole_gradient(keys):
    sinks = torch.tensor([1.0, -2.0, -math.inf, 0.0], requires_grad=True)
    call = decoding(sinks=sinks, causal=False)
    out, lse = ad.split_k(**call, return_lse=True)
    grad_out, grad_lse = out.detach().cos(), lse.detach().sin()
    part = call | {name: call[name][:, :, :keys] for name in "kv"}
    grads = ad.backward("split_k", grad_out, **part, out=out, lse=lse, grad_lse=grad_lse)
    assert_close(grads[3:], torch.autograd.grad((out, lse), sinks, (grad_out, grad_lse)))


def test_a_row_of_the_least_bias_gives_the_mean_of_uneven_chunks(monkeypatch):
    monkeypatch.setattr(split_k_chunks, "max_scores", lambda device: 7 * 16)
    call = decoding(bias=torch.full((10,), torch.finfo(torch.float32).min), causal=False)
    mean = call["v"].mean(2, keepdim=True).repeat_interleave(2, 1)
    assert_close(ad.split_k(**call), mean.expand(2, 4, 3, 8))


def test_a_compiled_call_names_a_missing_v():
    torch.compiler.reset()
    with pytest.raises(ad.InvalidInputError, match="`v` is of type NoneType"):
        torch.compile(ad.split_k, fullgraph=True, backend="aot_eager")(**decoding(v=None))


@pytest.mark.parametrize("compiled", [False, True])
def test_a_plan_is_not_reused_for_other_numbers(compiled):
    torch.compiler.reset()
    attend = torch.compile(ad.split_k, backend="aot_eager") if compiled else ad.split_k
    call = decoding(**stored(), window=2, softcap=1.0, k_scale=0.5, v_scale=0.5)
    for change in ({}, {"window": 3}, {"softcap": 2.0}, {"k_scale": 2.0}, {"v_scale": 2.0}):
        assert_close(attend(**call | change), dense("split_k", **call | change)[0])


def trainable(op, case):
    call = sample(op, case)
    for name in ("q", "k_jk", "bias", "sinks"):
        if name in call:
            call[name] = call[name].detach().requires_grad_()
    return call


def results(function, call):
    out, lse = function(call)
    return out, lse, *torch.autograd.grad((out, lse), leaves(call), (out.cos(), lse.exp().tanh()))


def attention(op):
    return lambda call: getattr(ad, op)(**call, return_lse=True)


@pytest.mark.parametrize(("op", "case"), CALLS)
def test_compiled_equals_eager(op, case):
    torch.compiler.reset()
    call = trainable(op, case)
    compiled = torch.compile(attention(op), fullgraph=True, dynamic=True, backend="aot_eager")
    assert_close(results(compiled, call), results(attention(op), call), rtol=0, atol=0)


@pytest.mark.parametrize(("op", "case"), CALLS)
def test_exported_equals_eager(op, case, tmp_path):
    call = trainable(op, case)
    tensors = {name: value for name, value in call.items() if torch.is_tensor(value)}

    class Model(torch.nn.Module):
        def forward(self, tensors):
            return attention(op)(call | tensors)

    torch.export.save(torch.export.export(Model(), (tensors,)), tmp_path / "model.pt2")
    program = torch.export.load(tmp_path / "model.pt2").module()
    assert_close(results(program, tensors), results(attention(op), call), rtol=0, atol=0)


@pytest.mark.parametrize("k_scale", [torch.tensor(0.5), torch.ones(2).half(), 0.5])
def test_traced_and_eager_calls_save_alike(k_scale):
    call = decoding(**stored(), k_scale=k_scale, sinks=torch.randn(4, requires_grad=True))
    call["q"].requires_grad_()
    wanted = torch.autograd.grad(ad.split_k(**call).sum(), leaves(call))
    with FlopCounterMode(display=False):
        out = torch.utils.checkpoint.checkpoint(ad.split_k, **call, use_reentrant=False)
    assert_close(torch.autograd.grad(out.sum(), leaves(call)), wanted)
    out = ad.split_k(**call)
    with FlopCounterMode(display=False):
        assert_close(torch.autograd.grad(out.sum(), leaves(call)), wanted)


def test_the_traced_op_knows_the_size_of_the_values():
    call = decoding(v=torch.randn(2, 2, 10, 5), return_lse=True)
    arguments = forward_arguments("split_k", (), call, None)
    torch.library.opcheck(torch.ops.attn_dispatch.forward.default, arguments, atol=0, rtol=0)


def test_backward_keeps_the_places_of_an_fp8_cache():
    call = trainable("split_k", "everything_fp8")
    out, lse = ad.split_k(**call, return_lse=True)
    grad_q, grad_k, grad_v, *biases = ad.backward("split_k", out, **call, out=out, lse=lse)
    assert grad_k is None and grad_v is None
    assert_close((grad_q, *biases), torch.autograd.grad(out, leaves(call), out))


def test_autocast_leaves_the_cache_its_scales_and_biases_alone():
    call = sample("split_k", "everything_fp8")
    with torch.autocast("cpu", torch.bfloat16):
        out = ad.split_k(**call)
    assert_close(out, ad.split_k(**call | {"q": call["q"].bfloat16()}), rtol=0, atol=0)


def test_work_follows_windows_lengths_and_sizes(make):
    call = decoding(k=stored()["k"], v=torch.zeros(2, 2, 10, 5).to(FP8), kv_lens=[10, 2], window=4)
    pairs, keys = (4 + 4 + 4) + (0 + 1 + 2), 6 + 2
    for op, given, flops in (
        ("split_k", call, 2 * (8 + 5) * 4 * pairs),
        ("floyd", operands(make, 2, 3, 2, 4, 5, 8) | {"lengths": [3, 1]}, 8 * 8 * 3 * (18 + 1)),
    ):
        with FlopCounterMode(display=False) as counter:
            ad.call(op, **given)
        assert counter.get_total_flops() == flops
    moved = split_k.moved_bytes(kernel_args("split_k", call))
    assert moved == (8 + 5) * (2 * 4 * 3 * 4 + 2 * keys)
