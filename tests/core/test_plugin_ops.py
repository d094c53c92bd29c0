"""What a plugin's op can say through its spec."""

import contextlib
import dataclasses
from typing import NamedTuple

import pytest
import torch
from helpers import plugin_of

import attn_dispatch as ad
from attn_dispatch.plugin import Backend, Kernel, OpSpec, Target, TensorArg
from attn_dispatch.testing import Case, cells, plugged_in, run_cells


class Args(NamedTuple):
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    hidden: torch.Tensor | None
    span: int


def normalize(q, k, v, *, hidden=None, span=None):
    return Args(q, k, v, hidden, k.shape[2] if span is None else span)


def dense(args):
    keys = torch.arange(args.k.shape[2])
    unseen = keys >= args.span
    if args.hidden is not None:
        unseen |= torch.isin(keys, args.hidden)
    scores = (args.q @ args.k.mT).masked_fill(unseen, -torch.inf)
    return scores.softmax(-1) @ args.v, scores.logsumexp(-1)


def forward(problem, args, result):
    for buffer, value in zip(result, dense(args), strict=False):
        buffer.copy_(value)


def backward(problem, args, result, upstream, grads):
    with torch.enable_grad():
        inputs = {name: getattr(args, name).detach().requires_grad_() for name in grads}
        found = torch.autograd.grad(
            dense(args._replace(**inputs))[0], [*inputs.values()], upstream.out
        )
    for buffer, grad in zip(grads.values(), found, strict=True):
        buffer.copy_(grad)


def narrow(make):
    return {"q": make.randn(2, 3, 5, 8), "k": make.randn(2, 3, 6, 8), "v": make.randn(2, 3, 6, 4)}


SPEC = OpSpec(
    name="mine",
    tensors=(*map(TensorArg, "qkv"), TensorArg("hidden", "index")),
    normalize=normalize,
    dense=dense,
    cases=lambda: [Case("narrow", narrow, [torch.float32])],
)
NARROW = {
    "out_shape": lambda tensors: (*tensors["q"].shape[:-1], tensors["v"].shape[-1]),
    "traits": {"narrow_v": lambda args: args.v.shape[-1] != args.q.shape[-1]},
}


@contextlib.contextmanager
def op(*options, **changes):
    limits = {"targets": [Target("cpu")], "dtypes": [torch.float32], "rank": 0, "op": "mine"}
    kernels = [
        Kernel(direction=run.__name__, run=run, options={"return_lse", *options}, **limits)
        for run in (forward, backward)
    ]
    backends = [Backend(name="mine", api_version=1, kernels=kernels)]
    with plugged_in(plugin_of(ops=[dataclasses.replace(SPEC, **changes)], backends=backends)):
        yield ad.backends()[-1]


@pytest.fixture
def qkv():
    return [t.transpose(1, 2).requires_grad_() for t in torch.randn(3, 2, 6, 3, 8)]


def test_the_spec_owns_the_shape_of_the_results(qkv):
    q, k, v = *qkv[:2], qkv[2][..., :4]
    wanted = dense(normalize(q, k, v))[0]
    with op("narrow_v", **NARROW):
        eager = lambda *tensors: ad.call("mine", *tensors)  # noqa: E731
        for attend in (eager, torch.compile(eager, backend="inductor", dynamic=True)):
            out = attend(q, k, v)
            torch.testing.assert_close(out, wanted)
            assert out.transpose(1, 2).is_contiguous()
        assert [outcome.status for outcome in run_cells(cells(op="mine"))] == ["passed"] * 2


def test_a_kernel_declines_a_trait_that_it_has_not_declared(qkv):
    with op(**NARROW):
        assert ad.explain("mine", *qkv).backend == "mine"
        with pytest.raises(ad.NoBackendError, match="does not support `narrow_v`"):
            ad.call("mine", *qkv[:2], qkv[2][..., :4])


@pytest.mark.parametrize("nothing", [[], torch.zeros(0, dtype=torch.long)], ids=["list", "tensor"])
def test_an_empty_index_does_not_make_the_call_empty(qkv, nothing):
    with op("hidden"):
        assert torch.equal(ad.call("mine", *qkv, hidden=nothing), ad.call("mine", *qkv))


def test_the_spec_says_what_is_empty(qkv):
    with op("span", is_empty=lambda args: args.span == 0):
        out, lse = ad.call("mine", *qkv, span=0, return_lse=True)
    assert not out.any()
    assert (lse == -torch.inf).all()


def test_a_default_that_normalize_rewrites_is_no_option_in_use(qkv):
    with op():
        assert ad.explain("mine", *qkv, span=None).problem.options == set()
        assert ad.explain("mine", *qkv, span=2).problem.options == {"span"}


@pytest.mark.parametrize("permissions", ["span", ("spam",), ("hidden",)])
def test_a_permission_that_is_no_option_is_refused_at_registration(permissions):
    with op(permissions=permissions) as status:
        assert "`permissions` of the op 'mine'" in status.reason


class Swapped(NamedTuple):
    q: torch.Tensor
    v: torch.Tensor
    k: torch.Tensor
    hidden: None = None


def annotated(q, k, v, *, size, hidden=None) -> Swapped:
    return Swapped(q, v, k)


def picky(q, k, v, *, hidden=None):
    assert q.shape[0] == 2
    return Swapped(q, v, k)


@pytest.mark.parametrize(
    "changes",
    [
        {"normalize": annotated, "cases": list},
        {"normalize": lambda q, k, v, *, hidden=None: Swapped(q, v, k), "cases": list},
        {"normalize": picky},
        {"normalize": lambda q, k, v, *, hidden=None: (q, k, v, hidden)},
    ],
)
def test_args_in_another_order_than_tensors_are_refused_at_registration(changes):
    with op(**changes) as status:
        assert not status.available
        assert "starts with q, k, v, hidden" in status.reason


def test_and_at_the_first_call_if_registration_could_not_tell(qkv):
    with op(normalize=picky, cases=list), pytest.raises(ad.InvalidInputError, match="starts with"):
        ad.call("mine", *qkv)
