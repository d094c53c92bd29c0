"""Every op under Inductor's CUDA graphs, and under a capture by hand, against eager results."""

import warnings

import pytest
import torch
from gpu_calls import every_kernel, gpu_call
from helpers import OPS, backend, kernel, leaves, sample
from torch._dynamo.utils import counters
from torch._inductor import config
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

import attn_dispatch as ad
from attn_dispatch._runtime import pins
from attn_dispatch._runtime.plan import Plan

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.filterwarnings("ignore::attn_dispatch.BackendWarning"),
]

# The first step warms up, the second records, and the others replay.
STEPS = 4


@pytest.fixture(autouse=True)
def launches(monkeypatch):
    """The directions for which Python ran a kernel, as a replay does not."""
    torch.compiler.reset()
    counters.clear()
    monkeypatch.setattr(pins, "uncapturable", frozenset())
    seen = []

    def spying(method):
        return lambda *call: seen.append(method.__name__) or method(*call)

    monkeypatch.setattr(Plan, "forward", spying(Plan.forward))
    monkeypatch.setattr(Plan, "backward", spying(Plan.backward))
    return seen


def layer(op, call):
    """With work on both sides, so that there is a graph even if the op stays out of it."""
    out = ad.call(op, **call | {"q": call["q"] * 2})
    return out * 0.5


def step(function, op, call):
    torch.compiler.cudagraph_mark_step_begin()
    out = function(op, call)
    inputs = leaves(call)
    grads = torch.autograd.grad(out, inputs, out.detach().clone()) if inputs else ()
    return [result.detach().clone() for result in (out, *grads)]


def with_new_values(call):
    def renewed(tensor):
        if not tensor.is_floating_point():
            return tensor
        values = torch.where(tensor.isnan(), tensor.detach(), torch.randn_like(tensor) / 2)
        return values.requires_grad_(tensor.requires_grad)

    return tree_map_only(torch.Tensor, renewed, call)


def follow(op, calls, launches, function=layer, compiled=None, **options):
    """Each step equals the eager one. Returns the launches of the last."""
    compiled = compiled or torch.compile(
        function, fullgraph=True, mode="reduce-overhead", **options
    )
    for call in map(with_new_values, calls):
        wanted = step(function, op, call)
        launches.clear()
        torch.testing.assert_close(step(compiled, op, call), wanted, rtol=4e-3, atol=4e-3)
    return list(launches)


@every_kernel
def test_every_kernel_is_replayed(op, backend, launches):
    assert follow(op, [gpu_call(op, backend)] * STEPS, launches) == []
    assert counters["inductor"]["cudagraph_skips"] == 0


def test_a_backward_on_reference_is_replayed(launches):
    for op, case in (("split_k", "paged"), ("floyd", "bias")):
        call = sample(op, case, torch.float16, grad=True, device="cuda")
        assert follow(op, [call] * STEPS, launches) == []


@pytest.mark.parametrize("op", OPS)
def test_dynamic_shapes(op, launches):
    call, calls = sample(op, dtype=torch.float16, grad=True, device="cuda"), []
    for batch in (11, 13):  # Unlike any other size, or Dynamo would tie the two together.
        grown = {
            name: value.new_zeros(batch, *value.shape[1:]).requires_grad_()
            for name, value in call.items()
            if getattr(value, "requires_grad", False)
        }
        calls += [call | grown] * STEPS
    assert follow(op, calls, launches, dynamic=True) == []
    assert counters["stats"]["unique_graphs"] == 1


@pytest.mark.parametrize("op", OPS)
def test_checkpointing(op, launches):
    def checkpointed(op, call):
        return checkpoint(layer, op, call, use_reentrant=False)

    call = sample(op, dtype=torch.float16, grad=True, device="cuda")
    assert follow(op, [call] * STEPS, launches, checkpointed) == []


@pytest.mark.parametrize("checkpointed", [False, True])
def test_dropout_is_new_in_each_replay_and_the_backward_follows_it(checkpointed, launches):
    def model(op, call):
        return checkpoint(layer, op, call, use_reentrant=False) if checkpointed else layer(op, call)

    call = gpu_call("floyd", "triton", "plain") | {"dropout_p": 0.5}
    compiled, outs = torch.compile(model, fullgraph=True, mode="reduce-overhead"), []
    for _ in range(STEPS + 1):
        launches.clear()
        out, *grads = step(compiled, "floyd", call)
        # The output is linear in the values, so this holds only if both passes drop alike.
        pairs = zip(grads, leaves(call), call, strict=False)
        through_values = sum((g.float() * t).sum() for g, t, name in pairs if name.startswith("v"))
        torch.testing.assert_close(
            through_values.detach(), out.float().square().sum(), rtol=5e-3, atol=0
        )
        outs.append(out)
    assert launches == []
    assert not torch.equal(outs[-1], outs[-2])


def changing_lengths(op, form):
    call = tree_map_only(torch.Tensor, lambda t: t.detach().nan_to_num(), gpu_call(op, "triton"))
    for name in "qkv":
        call[name].requires_grad_(op != "split_k")
    name = {"split_k": "kv_lens", "sliding_tile": "text_len", "block_sparse": "kv_block_sizes"}[op]
    if op == "split_k":
        call = sample(op, dtype=torch.float16, device="cuda")
    shape = call[name].shape if name in call else call["q"].shape[:1]
    return [call | {name: form(torch.randint(1, 60, shape))} for _ in range(STEPS + 1)]


@pytest.mark.parametrize("op", ["split_k", "sliding_tile", "block_sparse"])
@pytest.mark.parametrize("partition", [True, False])
def test_lengths_on_the_host_are_read_at_every_step(op, partition, launches):
    with config.patch(graph_partition=partition):
        assert "forward" in follow(op, changing_lengths(op, lambda t: t), launches)


@pytest.mark.parametrize("form", [lambda t: t[0].clone(), lambda t: int(t[0]), torch.Tensor.cuda])
def test_other_forms_of_a_changing_length(form, launches):
    follow("sliding_tile", changing_lengths("sliding_tile", form), launches)


def of_block_size(size):
    q, k, v = (torch.randn(1, 2, 4 * size, 64).half().cuda().requires_grad_() for _ in "qkv")
    mask = torch.rand(2, 4, 4, device="cuda") < 0.6
    return {"q": q, "k": k, "v": v, "block_mask": mask, "block_size": size}


@pytest.mark.parametrize("sizes", [[32], [128, 32, 128, 32]], ids=["static", "dynamic"])
def test_a_kernel_that_synchronises_stays_out_of_the_graph(sizes, launches):
    calls = [of_block_size(size) for size in sizes for _ in range(STEPS)]
    assert follow("block_sparse", calls, launches, dynamic=len(sizes) > 1) == [
        "forward",
        "backward",
    ]


def test_use_backend_takes_effect_after_a_graph_was_recorded(launches):
    calls = [sample("split_k", dtype=torch.float16, device="cuda")] * STEPS
    compiled, log = torch.compile(layer, fullgraph=True, mode="reduce-overhead"), []
    with backend("undeclared", kernel("split_k", log=log, rank=-1, capturable=None)):
        assert follow("split_k", calls, launches, compiled=compiled) == []
        with ad.use_backend("undeclared"):
            assert follow("split_k", calls, launches, compiled=compiled) == ["forward"]
        assert len(log) == 2 * STEPS
        assert follow("split_k", calls[:1], launches, compiled=compiled) == []


def test_a_backward_alone_is_replayed(launches):
    def both(op, call):
        out, lse = ad.call(op, **call, return_lse=True)
        return ad.backward(op, out, **call, out=out, lse=lse)[0]

    calls = [sample("sliding_tile", dtype=torch.float16, device="cuda")] * STEPS
    assert follow("sliding_tile", calls, launches, both) == []


def test_an_exported_program_trains_under_reduce_overhead(launches):
    class Layer(torch.nn.Module):
        def forward(self, call):
            return layer("floyd", call)

    call = sample("floyd", dtype=torch.float16, grad=True, device="cuda")
    program = torch.export.export(Layer(), (call,)).module()
    follow("floyd", [call] * STEPS, launches, lambda op, call: program(call))


def capture(op, call):
    ad.call(op, **call)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The CUDA Graph is empty")
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            ad.call(op, **call)


def test_a_capture_by_hand_names_what_it_cannot_record(monkeypatch):
    with pytest.raises(RuntimeError, match="block_sparse forward on reference waits for the GPU"):
        capture("block_sparse", of_block_size(32))
    call, lengths = sample("split_k", dtype=torch.float16, device="cuda"), torch.tensor([5, 9])
    for on_host in (lengths, lengths.pin_memory()):
        with pytest.raises(ad.InvalidInputError, match="`kv_lens` is a CPU tensor"):
            capture("split_k", call | {"kv_lens": on_host})
    monkeypatch.setenv("ATTN_DISPATCH_CHECK", "1")
    with pytest.raises(RuntimeError, match="ATTN_DISPATCH_CHECK reads lengths back"):
        capture("split_k", call | {"kv_lens": lengths.cuda()})
    capture("split_k", call | {"kv_lens": [5, 9]})


def test_a_plugin_that_declares_nothing_can_still_be_captured_by_hand():
    log = []
    with backend("undeclared", kernel("split_k", log=log, rank=999, capturable=None)):
        capture("split_k", sample("split_k", dtype=torch.float16, device="cuda"))
    assert len(log) == 2
