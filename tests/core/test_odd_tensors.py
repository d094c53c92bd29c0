"""Tensors that are not what their memory says, and calls under torch's modes."""

import contextlib
import functools

import pytest
import torch
from helpers import OPS, backend, by_address, kernel, leaves, sample
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import attn_dispatch as ad
from attn_dispatch._contract.tensors import to_device
from attn_dispatch._select import registry
from attn_dispatch.plugin import Upstream


class Lazy(torch.Tensor):
    """Has no storage, and gives up its values to aten ops alone."""

    def __new__(cls, inner):
        lazy = cls._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        lazy.inner = inner
        return lazy

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        assert func.namespace == "aten"
        if func is torch.ops.aten.detach.default:
            return cls(args[0].inner)
        args, kwargs = tree_map_only(cls, lambda lazy: lazy.inner, (args, kwargs or {}))
        return func(*args, **kwargs)


def negated_lazily(tensor):
    return torch.complex(tensor, -tensor).conj().imag


def counting():
    return FlopCounterMode(display=False)


@contextlib.contextmanager
def addressing(op):
    pair = (kernel(op, d, run=by_address(op, d)) for d in ("forward", "backward"))
    with backend("by_address", *pair):
        yield


@pytest.mark.parametrize("disguise", [Lazy, negated_lazily, torch.Tensor.to_sparse])
@pytest.mark.parametrize("mode", [contextlib.nullcontext, counting], ids=["eager", "op"])
def test_upstream_gradients_reach_a_kernel_in_memory(disguise, mode):
    call = sample("split_k", grad=True) | {"return_lse": True}
    results = ad.split_k(**call)
    upstream = [torch.randn_like(result) for result in results]
    wanted = torch.autograd.grad(results, leaves(call), upstream)
    with addressing("split_k"):
        with mode():
            results = ad.split_k(**call)
        got = torch.autograd.grad(results, leaves(call), list(map(disguise, upstream)))
    torch.testing.assert_close(got, wanted)


def test_saved_tensors_that_come_back_lazy_reach_a_kernel_in_memory():
    call = sample("floyd", "bias", grad=True)
    wanted = torch.autograd.grad(ad.floyd(**call).square().sum(), leaves(call))
    with addressing("floyd"):
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, Lazy):
            out = ad.floyd(**call)
        torch.testing.assert_close(torch.autograd.grad(out.square().sum(), leaves(call)), wanted)


def test_lazy_inputs_reach_a_kernel_in_memory():
    q, k, v = sample("split_k").values()
    wanted = ad.split_k(q, k, v), ad.split_k(q, torch.zeros_like(k), v)
    with addressing("split_k"):
        ad.split_k(q, k, torch.complex(v, v).imag)  # The same sizes and strides, cached.
        got = (
            ad.split_k(q, k, negated_lazily(v)),
            ad.split_k(q, torch._efficientzerotensor(k.shape), v),
        )
    torch.testing.assert_close(got, wanted)


def test_a_meta_tensor_among_real_ones_is_refused_under_a_mode_too():
    call = sample("split_k")
    with counting(), pytest.raises(ad.InvalidInputError, match="`k` is on meta"):
        ad.split_k(**call | {"k": call["k"].to("meta")})


def test_batched_gradients_get_our_own_error():
    call = sample("split_k", grad=True)
    out = ad.split_k(**call)
    with pytest.raises(ad.InvalidInputError, match="batched gradient"):
        torch.autograd.grad(out, call["q"], torch.ones(2, *out.shape), is_grads_batched=True)


def varied(op):
    """Calls whose tensors the core adapts: of low rank, narrow, or given as a list."""
    call = sample(op, grad=True)
    if op == "floyd":
        bias = torch.randn(call["k_ij"].shape[3], requires_grad=True)
        return {"bias": bias, "mask": bias > -1, "dropout_p": 0.25} | call
    if op == "block_sparse":
        return call | {"kv_block_sizes": torch.full(call["block_mask"].shape[-1:], 50)}
    if op == "sliding_tile":
        return sample(op, "text_as_int", grad=True)
    if op == "split_k":
        return call | {"kv_starts": torch.tensor([1, 2], dtype=torch.int16), "kv_lens": [9, 30]}
    return sample(op, "biases", grad=True)


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("counted", ["forward", "backward"])
def test_a_checkpoint_may_recompute_under_another_mode(op, counted):
    call = varied(op)

    def gradients(run, forward_mode, backward_mode):
        torch.manual_seed(0)
        with forward_mode():
            loss = run(lambda *_: ad.call(op, **call), *leaves(call)).square().sum()
        with backward_mode():
            return torch.autograd.grad(loss, leaves(call))

    modes = [counting if counted == d else contextlib.nullcontext for d in ("forward", "backward")]
    torch.testing.assert_close(
        gradients(functools.partial(checkpoint, use_reentrant=False), *modes),
        gradients(lambda f, *_: f(), contextlib.nullcontext, contextlib.nullcontext),
    )


@pytest.mark.parametrize("mode", [contextlib.nullcontext, counting], ids=["eager", "op"])
def test_lengths_edited_before_the_backward_raise_or_change_nothing(mode):
    call = sample("split_k", grad=True)
    wanted = torch.autograd.grad(ad.split_k(**call, kv_lens=[9, 30]).sum(), leaves(call))
    listed, narrow, wide = [9, 30], torch.tensor([9, 30]).short(), torch.tensor([9, 30])
    with mode():
        losses = [ad.split_k(**call, kv_lens=lens).sum() for lens in (listed, narrow, wide)]
    listed[0] = narrow[0] = wide[0] = 2
    for loss in losses[:2]:
        torch.testing.assert_close(torch.autograd.grad(loss, leaves(call)), wanted)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        losses[2].backward()


@pytest.mark.parametrize("op", OPS)
def test_a_plan_made_under_inference_mode_serves_outside_it(op):
    seen, call = [], sample(op)
    with backend("spy", kernel(op, check=lambda problem: seen.append(problem.args.q) or ())):
        with torch.inference_mode():
            wanted = ad.call(op, **call)
        assert torch.equal(ad.call(op, **call), wanted)
    assert [twin.is_inference() for twin in seen] == [False]


@pytest.mark.parametrize(
    ("op", "case"),
    [("split_k", "paged"), ("sliding_tile", "text"), ("block_sparse", "variable_sizes")],
)
def test_value_checks_pass_over_tensors_without_data(op, case, monkeypatch):
    monkeypatch.setenv("ATTN_DISPATCH_CHECK", "1")
    call = sample(op, case, grad=True)
    mode = FakeTensorMode()
    for convert, context in (
        (lambda t: t.to("meta"), contextlib.nullcontext()),
        (mode.from_tensor, mode),
    ):
        hollow = tree_map_only(torch.Tensor, convert, call)
        with context:
            grads = torch.autograd.grad(ad.call(op, **hollow).sum(), leaves(hollow))
        assert [grad.shape for grad in grads] == [leaf.shape for leaf in leaves(call)]


@pytest.mark.parametrize(
    ("device", "pinned", "non_blocking"),
    [("cuda", False, True), ("cuda", True, False), ("mps", False, False), ("xpu", False, False)],
)
def test_a_copy_from_the_host_is_non_blocking_only_where_that_is_safe(device, pinned, non_blocking):
    class Source:
        def is_pinned(self):
            return pinned

        def to(self, device, non_blocking):
            return non_blocking

    assert to_device(Source(), torch.device(device)) is non_blocking


def test_the_environment_is_read_from_whatever_replaces_it(monkeypatch):
    registry.changed()
    monkeypatch.setattr("os.environ", {"ATTN_DISPATCH_BACKEND": "nonesuch"})
    with pytest.raises(ad.InvalidInputError, match="unknown backend 'nonesuch'"):
        ad.split_k(**sample("split_k"))


def test_an_upstream_gradient_is_written_out_only_where_its_rows_or_columns_repeat():
    shape = (2, 3, 5, 4)
    for stored, copied in (((1, 1, 5, 4), False), ((2, 3, 1, 4), True), ((), True)):
        given = torch.randn(stored).expand(shape)
        by_row = Upstream(given).out_by_row()
        assert torch.equal(by_row, given)
        assert by_row.is_contiguous() if copied else by_row is given
