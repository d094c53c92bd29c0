import contextlib
import operator

import numpy as np
import pytest
import torch
from functorch.compile import make_boxed_func
from helpers import OPS, backend, kernel, leaves, sample
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.testing import CompileCounterWithBackend
from torch._dynamo.utils import counters
from torch.fx.experimental.proxy_tensor import make_fx

import attn_dispatch as ad
from attn_dispatch._runtime import pins, traced
from attn_dispatch._runtime.traced import forward_arguments
from attn_dispatch.testing.cases._common import heads_inside, relaid

CASES = {
    "floyd": "bias",
    "block_sparse": "variable_sizes",
    "sliding_tile": "text_as_int",
    "sliding_chunk_2d": "biases",
    "split_k": "paged",
}


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch.compiler.reset()


def permuted(op):
    call = relaid(sample(op, CASES[op]), lambda t: heads_inside(t.nan_to_num()).requires_grad_())
    return {n: v.requires_grad_() if n.endswith("bias") else v for n, v in call.items()}


def with_gradients(function, call):
    out, lse = function(call)
    return out, lse, *torch.autograd.grad(out.square().sum() + lse.exp().sum(), leaves(call))


@pytest.mark.parametrize("op", OPS)
def test_opcheck_on_permuted_inputs(op):
    arguments = forward_arguments(op, (), permuted(op) | {"return_lse": True}, None)
    torch.library.opcheck(torch.ops.attn_dispatch.forward.default, arguments, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("op", "compiler"),
    [*((op, "aot_eager") for op in OPS), ("floyd", "inductor"), ("sliding_tile", "inductor")],
)
def test_fullgraph_equals_eager_in_values_and_strides(op, compiler):
    def attend(call):
        return getattr(ad, op)(**call, scale=0.05, return_lse=True)

    call = permuted(op)
    compiled = torch.compile(attend, fullgraph=True, dynamic=True, backend=compiler)
    for got, wanted in zip(
        with_gradients(compiled, call), with_gradients(attend, call), strict=True
    ):
        assert torch.equal(got, wanted)
        assert got.squeeze().stride() == wanted.squeeze().stride()


def test_changing_shapes_and_windows_compile_once():
    def attend(q, grid, window):
        scale = q.shape[-1] ** -0.5
        return ad.call("sliding_chunk_2d", q, q, q, grid=grid, window=window, scale=scale)

    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(attend, fullgraph=True, dynamic=True, backend=counter)
    for grid, window in (((5, 7), 4), ((6, 9), 2), ((11, 4), 5)):
        q = torch.randn(2, 3, grid[0] * grid[1], 8, requires_grad=True)
        grads = (torch.autograd.grad(f(q, grid, window).sum(), q) for f in (compiled, attend))
        torch.testing.assert_close(*grads)
    assert counter.frame_count == 1


def test_the_choice_is_made_at_run_time_and_handed_to_the_backward():
    log, call = [], sample("floyd", grad=True)
    compiled = torch.compile(
        lambda call: ad.call("floyd", **call), fullgraph=True, backend="aot_eager"
    )
    pair = (kernel(direction=d, log=log, rank=-1) for d in ("forward", "backward"))
    with backend("low", *pair):
        unforced = compiled(call)
        with ad.use_backend("low"):
            forced = compiled(call)
            unforced.sum().backward()
        assert log == ["forward"]
        forced.sum().backward()
    assert log == ["forward", "backward"]


def test_dropout_stats_and_autocast_under_compile():
    def attend(call):
        with torch.autocast("cpu", torch.bfloat16):
            return ad.floyd(**call, dropout_p=0.3, return_stats=True, backend=["reference"])

    def run(function):
        torch.manual_seed(3)
        returned = function(call)
        return *returned, *torch.autograd.grad(returned[0].sum(), leaves(call))

    call = sample("floyd", grad=True)
    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(run(compiled), run(attend), rtol=0, atol=0)


def test_backward_and_merge_compile():
    def step(q, k, v):
        out, lse = ad.merge(*zip(ad.split_k(q, k, v, return_lse=True), strict=True))
        return ad.backward("split_k", out, q, k, v, out=out, lse=lse)

    tensors = sample("split_k").values()
    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(*tensors), step(*tensors))


def test_bad_input_raises_our_error_from_compiled_code():
    compiled = torch.compile(
        lambda call: ad.call("split_k", **call), fullgraph=True, backend="aot_eager"
    )
    with pytest.raises(ad.InvalidInputError, match="`kv_lens` holds 999"):
        compiled(sample("split_k") | {"kv_lens": torch.tensor([1, 999])})


def test_export_and_make_fx_record_the_op():
    class Decode(torch.nn.Module):
        def forward(self, q, k, v):
            return ad.split_k(q, k, v, causal=False)

    q, k, v = sample("split_k").values()
    Decode()(q, k, v)
    for graph in (torch.export.export(Decode(), (q, k, v)).module(), make_fx(Decode())(q, k, v)):
        assert torch.equal(graph(2 * q, k, v), Decode()(2 * q, k, v))


def test_an_export_without_gradients_says_so_in_a_backward():
    q, k, v = sample("split_k").values()
    graph = make_fx(lambda q, k, v: ad.split_k(q, k, v))(q, k, v)
    with pytest.raises(RuntimeError, match="traced with gradients for nothing"):
        graph(q.requires_grad_(), k, v).sum().backward()


def test_numpy_scalars_compile():
    def attend(q, window, scale):
        return ad.sliding_chunk_2d(q, q, q, grid=(4, 6), window=window, scale=scale)

    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
    q = torch.randn(1, 2, 24, 8, requires_grad=True)
    for options in ((np.int64(2), 1 / np.sqrt(16)), (np.int64(1), np.float64(2))):
        grads = (torch.autograd.grad(f(q, *options).square().sum(), q) for f in (compiled, attend))
        torch.testing.assert_close(*grads)


def test_a_compiled_forward_mode_derivative_is_an_error_not_zero():
    q, k, v = sample("split_k").values()

    def tangent(q):
        return torch.func.jvp(lambda x: ad.split_k(x, k, v), (q,), (q,))[1]

    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.compile(tangent, backend="aot_eager")(q)


def test_a_misspelt_option_raises_our_error_from_compiled_code():
    compiled = torch.compile(lambda call: ad.call("split_k", **call, casual=True), backend="eager")
    with pytest.raises(ad.InvalidInputError, match="Did you mean 'causal'"):
        compiled(sample("split_k"))


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(traced, "GRAPHED_DEVICES", ("cpu",))
    monkeypatch.setattr(pins, "uncapturable", frozenset())


def rounding_pair(log):
    return [kernel(direction=d, private_lse=True, log=log) for d in ("forward", "backward")]


@pytest.mark.parametrize("tracer", ["compile", "pinned", "export"])
@pytest.mark.parametrize("change", ["a better one comes", "it leaves"])
def test_the_backward_is_the_partner_of_the_forward_that_ran(tracer, change, as_on_a_gpu):
    class Model(torch.nn.Module):
        def forward(self, call):
            return ad.floyd(**call)

    log, call = [], sample("floyd", grad=True)
    better = (
        kernel(direction=d, rank=99, log=log, label="better") for d in ("forward", "backward")
    )
    with contextlib.ExitStack() as stack:
        stack.enter_context(backend("rounding", *rounding_pair(log)))
        if tracer != "export":
            compiler = recording([]) if tracer == "pinned" else "aot_eager"
            out = torch.compile(Model(), fullgraph=True, backend=compiler)(call)
        else:
            out = torch.export.export(Model(), (call,)).module()(call)
        if change == "it leaves":
            stack.close()
        else:
            stack.enter_context(backend("better", *better))
        out.sum().backward()
    assert log == ["forward", "backward"]


@pytest.mark.usefixtures("as_on_a_gpu")
def test_for_cuda_graphs_each_override_and_set_of_plugins_compiles_once(monkeypatch):
    log, call, counter = [], sample("floyd"), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(lambda: ad.floyd(**call), fullgraph=True, backend=counter)
    with backend("low", kernel(log=log, label="low", rank=-1)):
        for _ in range(2):
            compiled()
            with ad.use_backend("low"):
                compiled()
            with monkeypatch.context() as patch:
                patch.setenv("ATTN_DISPATCH_BACKEND", "low,reference")
                compiled()
        assert (log, counter.frame_count) == (["low"] * 4, 3)
        with backend("high", kernel(log=log, label="high")):
            compiled()
        compiled()
    assert (log[4:], counter.frame_count) == (["high"], 4)


def recording(seen):
    """A compiler that notes which of our ops are in the graphs that Inductor would get."""

    def note(graph, _):
        targets = (str(node.target).partition(".") for node in graph.graph.nodes)
        seen.extend(name for space, _, name in targets if space == "attn_dispatch")
        return make_boxed_func(graph)

    return aot_autograd(fw_compiler=note)


@pytest.mark.parametrize("declared", [True, False, None])
def test_only_kernels_that_declare_it_go_into_cuda_graphs(declared, as_on_a_gpu):
    seen, call = [], sample("floyd", grad=True)
    with backend("acme", kernel(direction="backward", capturable=declared)):
        compiled = torch.compile(lambda: ad.floyd(**call), fullgraph=True, backend=recording(seen))
        compiled().sum().backward()
    assert len(seen) == 2
    ops = [operator.attrgetter(name)(torch.ops.attn_dispatch) for name in seen]
    assert {torch.Tag.cudagraph_unsafe not in op.tags for op in ops} == {bool(declared)}


def test_a_call_that_checks_device_values_stays_out_of_cuda_graphs(monkeypatch, as_on_a_gpu):
    seen, call = [], sample("split_k", "paged")
    compiled = torch.compile(lambda: ad.split_k(**call), fullgraph=True, backend=recording(seen))
    compiled()
    monkeypatch.setenv("ATTN_DISPATCH_CHECK", "1")
    compiled()
    assert seen == ["forward_pinned.default", "forward.bare"]


def test_a_dynamic_size_that_leaves_the_capturable_kernel_compiles_again(as_on_a_gpu):
    seen = []
    compiled = torch.compile(
        lambda q: ad.sliding_chunk_2d(q, q, q, grid=(1, q.shape[2]), window=2),
        dynamic=True,
        backend=recording(seen),
    )
    short = kernel(
        "sliding_chunk_2d", capturable=True, check=lambda p: ["long"] * (p.args.q.shape[2] > 9)
    )
    with backend("short", short):
        for tokens in (5, 7, 11):
            compiled(torch.randn(2, 3, tokens, 4))
        assert seen == ["forward_pinned.default"]
        for tokens in (5, 11, 13):
            compiled(torch.randn(2, 3, tokens, 4))
    assert seen[1:] == ["forward.bare"]


@pytest.mark.parametrize("strict", [False, True])
def test_an_export_holds_no_pin(strict):
    class Decode(torch.nn.Module):
        def forward(self, q):
            return ad.split_k(q, q, q)

    program = torch.export.export(Decode(), (torch.randn(1, 2, 3, 4),), strict=strict)
    for graph in (program.graph, program.run_decompositions().graph):
        ours = [node.target for node in graph.nodes if "attn_dispatch" in str(node.target)]
        assert ours == [torch.ops.attn_dispatch.forward.default]


@pytest.mark.parametrize("op", OPS)
def test_opcheck_of_the_compiled_op(op):
    arguments = *forward_arguments(op, (), permuted(op) | {"return_lse": True}, None), pins.current
    torch.library.opcheck(
        torch.ops.attn_dispatch.forward_compiled.default, arguments, atol=0, rtol=0
    )


@pytest.mark.parametrize(
    ("options", "pinned"),
    [
        ({"backend": "aot_eager"}, False),
        ({"backend": "inductor"}, False),
        ({"backend": "inductor", "mode": "reduce-overhead"}, True),
        ({"backend": "inductor", "options": {"triton.cudagraphs": True}}, True),
    ],
    ids=str,
)
def test_only_a_compiler_that_records_cuda_graphs_pins_the_choice(options, pinned, as_on_a_gpu):
    q, log = torch.randn(1, 2, 3, 4), []
    compiled = torch.compile(lambda q: ad.split_k(q, q, q), fullgraph=True, **options)
    counters.clear()
    with backend("low", kernel("split_k", log=log, rank=-1)):
        compiled(q)
        with ad.use_backend("low"):
            compiled(q)
    assert (log, counters["stats"]["unique_graphs"]) == (["forward"], 1 + pinned)


def test_a_value_that_is_no_tensor_raises_our_error_from_compiled_code():
    compiled = torch.compile(lambda q: ad.split_k(q, 1.0, q), fullgraph=True, backend="aot_eager")
    with pytest.raises(ad.InvalidInputError, match="`k` is of type float"):
        compiled(torch.randn(1, 2, 3, 4))
