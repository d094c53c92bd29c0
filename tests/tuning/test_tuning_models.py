"""Tuning within a model: autograd, autocast, checkpoints, compiled code and threads."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from functorch.compile import make_boxed_func
from helpers import backend, kernel, leaves, sample
from torch._dynamo.backends.common import aot_autograd
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import attn_dispatch as ad
from attn_dispatch._runtime import traced
from attn_dispatch._runtime.tuning import agreement, session


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_a_train_step_with_dropout_gives_the_same_bits_and_random_state(field, reentrant):
    def draws_once_in_a_trial(*call):
        if session._in_trial:
            torch.rand(1)

    field.add("old", 20.0, 30.0, "floyd", rank=20, after=draws_once_in_a_trial)
    field.add("new", 10.0, 10.0, "floyd")

    def layer(*tensors):
        return ad.floyd(*tensors, dropout_p=0.5).sin()

    def step(block):
        tensors, hooked = leaves(sample("floyd", grad=True)), []
        tensors[0].register_hook(hooked.append)
        torch.manual_seed(0)
        with block, torch.autocast("cpu", torch.bfloat16):
            if reentrant is None:
                out = layer(*tensors)
            else:
                out = checkpoint(layer, *tensors, use_reentrant=reentrant)
            out.sum().backward()
        return out, tensors, [t.grad for t in tensors], hooked, torch.get_rng_state()

    torch.testing.assert_close(step(contextlib.nullcontext()), step(ad.tune()), rtol=0, atol=0)
    assert field.log[-2:] == ["new forward", "new backward"]


def layer(q, k, v):
    return ad.split_k(q, k, v).sin()


def test_compiled_code_is_tuned_and_follows_the_table(rivals, qkv, tmp_path):
    compiled, inputs = torch.compile(layer, fullgraph=True, backend="aot_eager"), qkv(grad=True)
    assert rivals.ran(compiled, *inputs) == ["old forward", "old backward"]
    with torch.compiler.set_stance("fail_on_recompile"):
        with ad.tune(tmp_path / "t.json"):
            assert rivals.ran(compiled, *inputs)[-2:] == ["new forward", "old backward"]
        assert rivals.ran(layer, *inputs) == ["new forward", "old backward"]
        ad.load_tuning(None)
        assert rivals.ran(compiled, *inputs) == ["old forward", "old backward"]
        ad.load_tuning(tmp_path / "t.json")
        assert rivals.ran(compiled, *inputs) == ["new forward", "old backward"]


def test_code_for_cuda_graphs_is_unpinned_within_a_block_and_pinned_to_each_table(
    rivals, qkv, tmp_path, monkeypatch
):
    def compiler(graph, _):
        ops = [n for n in graph.graph.nodes if "attn_dispatch" in str(n.target)]
        pins.extend(op.args[-1] if "pinned" in str(op.target) else "" for op in ops)
        return make_boxed_func(graph.forward)

    monkeypatch.setattr(traced, "GRAPHED_DEVICES", ("cpu",))
    pins, path = [], tmp_path / "t.json"
    compiled = torch.compile(layer, fullgraph=True, backend=aot_autograd(fw_compiler=compiler))
    assert rivals.ran(compiled, *qkv()) == ["old forward"]
    with ad.tune(path):
        assert rivals.ran(compiled, *qkv())[-1] == "new forward"
        ad.split_k(*qkv(keys=99))
        assert rivals.ran(compiled, *qkv()) == ["new forward"]
    for table, winner in ((path, "new"), (None, "old"), (path, "new")):
        ad.load_tuning(table)
        assert rivals.ran(compiled, *qkv()) == [f"{winner} forward"]
    assert len(set(pins)) == len(pins) == 3 and pins[1] == ""


@pytest.mark.parametrize("compiled", [False, True])
def test_a_backward_keeps_its_forwards_table(field, qkv, compiled):
    field.add("old", 20.0, 30.0, rank=20)
    field.add("twin", 10.0, 10.0, private_lse=True)
    run = torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer
    early = run(*qkv(grad=True))
    with ad.tune():
        late = run(*qkv(grad=True))
        assert field.ran(lambda: early) == ["old backward"]
    ad.load_tuning(None)
    assert field.ran(lambda: late) == ["twin backward"]


def test_a_backward_that_stands_alone_is_tuned_on_the_given_gradient(field, qkv):
    given = []
    field.add("old", None, 30.0, rank=20)
    field.add("new", None, 10.0, after=lambda *call: given.append(call[3].out))
    out, lse = ad.split_k(*qkv(), return_lse=True)
    with ad.tune():
        ad.backward("split_k", out, *qkv(), out=out, lse=lse)
        with pytest.raises(ad.InvalidInputError, match="`lse`"):
            ad.backward("split_k", out, *qkv(keys=99), out=out, lse=lse[0])
    assert field.log[-1] == "new backward" and all(torch.equal(g, out) for g in given)


def test_modes_see_one_call(rivals, qkv):
    def flops():
        with FlopCounterMode(display=False) as counter, torch.inference_mode():
            ad.split_k(*qkv())
        return counter.get_total_flops()

    with ad.tune():
        counted = flops()
    assert counted == flops() > 0 and rivals.log[-1] == "new forward"


def test_threads_time_a_problem_once(rivals, qkv, capsys):
    with ad.tune(), ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: ad.split_k(*qkv()), range(4)))
    assert capsys.readouterr().err.count("timing") == 1
    assert rivals.log[-4:] == ["new forward"] * 4


def test_nothing_is_timed_during_a_capture(rivals, qkv, monkeypatch, capsys):
    with ad.tune():
        with monkeypatch.context() as patch:
            patch.setattr(session, "capturing", lambda device: True)
            assert rivals.ran(ad.split_k, *qkv()) == ["old forward"]
        assert "a CUDA graph is being captured" in capsys.readouterr().err
        assert rivals.ran(ad.split_k, *qkv())[-1] == "new forward"


def test_a_kernel_may_call_an_op_and_calls_without_kernels_pass(field, qkv):
    def nested(problem, args, result):
        out, lse = ad.split_k(*args[:3], return_lse=True, backend="reference")
        result.out.copy_(out)
        result.lse.copy_(lse)

    with backend("nested", kernel("split_k", run=nested)), ad.tune():
        assert not ad.split_k(*qkv(keys=0)).any()
        assert ad.split_k(*(t.to("meta") for t in qkv())).is_meta
        ad.split_k(*qkv())
        assert ad.explain("split_k", *qkv()).forward.ms == 100


def backward_by_autograd(problem, args, result, upstream, grads):
    with torch.enable_grad():
        inputs = [tensor.detach().requires_grad_() for tensor in args[:3]]
        out = torch.nn.functional.scaled_dot_product_attention(*inputs)
        for name, grad in zip("qkv", torch.autograd.grad(out, inputs, upstream.out), strict=True):
            grads[name].copy_(grad)


@pytest.mark.filterwarnings("error::attn_dispatch.BackendWarning")
def test_a_checkpoint_does_not_see_what_a_timed_kernel_saves(field, qkv):
    def gradients(block):
        inputs = qkv(grad=True, queries=1)
        with block:
            return torch.autograd.grad(
                checkpoint(layer, *inputs, use_reentrant=False).sum(), inputs
            )

    with backend("wrapper", kernel("split_k", "backward", run=backward_by_autograd)):
        torch.testing.assert_close(gradients(contextlib.nullcontext()), gradients(ad.tune()))


def test_a_recomputation_gets_its_forwards_kernel_after_an_attempt_that_failed(
    field, qkv, monkeypatch
):
    def short_once(*call):
        monkeypatch.setattr(agreement, "sketch", sketch)
        raise torch.OutOfMemoryError

    sketch, inputs = agreement.sketch, qkv(grad=True)
    monkeypatch.setattr(agreement, "sketch", short_once)
    field.add("old", 20.0, 30.0, rank=20)
    field.add("twin", 10.0, 10.0, private_lse=True)
    with ad.tune(), pytest.warns(ad.BackendWarning, match="too little free memory"):
        ran = field.ran(checkpoint, layer, *inputs, use_reentrant=False)
    assert ran[-2:] == ["old forward", "old backward"]
    assert field.ran(layer, *inputs) == ["twin forward", "twin backward"]
