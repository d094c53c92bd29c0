"""Every GPU kernel under streams, graphs, threads, the compiler, autocast and checkpointing."""

import concurrent.futures
import functools

import pytest
import torch
from gpu_calls import KERNELS, assert_same, every_kernel, gpu_call, out_of_range, step
from helpers import OPS, leaves, sample
from torch._dynamo.testing import CompileCounterWithBackend
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.utils.checkpoint import checkpoint

import attn_dispatch as ad

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("op", OPS)
def test_the_automatic_choice_is_a_gpu_backend(op):
    choice = ad.explain(op, **sample(op, dtype=torch.bfloat16, device="cuda"))
    assert choice.backend in {backend for name, backend in KERNELS if name == op}


@every_kernel
def test_nothing_synchronises_on_a_first_or_a_later_call(op, backend):
    call = gpu_call(op, backend)
    wanted = step(op, call)
    ad._select.registry.changed()
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = step(op, call), step(op, call)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same(results, (wanted, wanted))


@every_kernel
def test_work_follows_the_current_stream(op, backend):
    wanted, call = step(op, gpu_call(op, backend)), gpu_call(op, backend)
    real = call["q"].detach().clone()
    call["q"].detach().zero_()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)  # A kernel on another stream would read the zeros.
        call["q"].detach().copy_(real)
        assert_same(step(op, call), wanted)


def test_dropout_differs_between_replays_and_repeats_with_a_seed():
    call = sample("floyd", "dropout", torch.float16, device="cuda")
    ad.floyd(**call)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = ad.floyd(**call)

    def replay():
        graph.replay()
        return out.clone()

    torch.manual_seed(0)
    first, second = replay(), replay()
    torch.manual_seed(0)
    assert torch.equal(replay(), first)
    assert not torch.equal(first, second)


@every_kernel
def test_compiled_with_a_changing_batch(op, backend):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(ad.call, fullgraph=True, dynamic=True, backend=counter)
    for batch in (11, 13):  # Unlike any other size, or Dynamo would tie the two together.
        call = gpu_call(op, backend, "plain")
        for name in ad._select.registry.op_spec(op).names("value"):
            shape = (batch, *call[name].shape[1:])
            call[name] = torch.randn(shape, device="cuda").half().requires_grad_(op != "split_k")
        assert_same(step(op, call, compiled), step(op, call))
    assert counter.frame_count == 1


@every_kernel
def test_autocast(op, backend):
    wanted = step(op, gpu_call(op, backend))
    with torch.no_grad():  # A plan for these very tensors, made with autocast off.
        single = gpu_call(op, backend, dtype=torch.float32) | {"backend": "reference"}
        assert ad.call(op, **single).dtype == torch.float32
        with torch.autocast("cuda", torch.float16):
            assert ad.call(op, **single).dtype == torch.float16
    with torch.autocast("cuda", torch.float16):
        out, *grads = step(op, gpu_call(op, backend, dtype=torch.float32))
    assert out.dtype == torch.float16
    assert_same((out, *(grad.half() for grad in grads)), wanted)


@pytest.mark.parametrize(("op", "backend"), [pair for pair in KERNELS if pair[0] != "split_k"])
def test_activation_checkpointing(op, backend):
    call = gpu_call(op, backend) | ({"dropout_p": 0.15} if op == "floyd" else {})

    def checkpointed(op, **call):
        # Checkpointing restores the generator of the devices that its tensor arguments are on.
        return checkpoint(lambda *_: ad.call(op, **call), *leaves(call), use_reentrant=False)

    torch.manual_seed(0)
    wanted = step(op, call)
    torch.manual_seed(0)
    assert_same(step(op, call, checkpointed), wanted)


def test_eight_threads_with_different_overrides():
    work = [*KERNELS, ("block_sparse", "reference")]
    wanted = [step(op, gpu_call(op, backend)) for op, backend in work]
    ad._select.registry.changed()

    def repeat(op, backend):
        with ad.use_backend(backend), torch.cuda.stream(torch.cuda.Stream()):
            call = gpu_call(op, backend) | {"backend": None}
            results = [step(op, call) for _ in range(25)]
            torch.cuda.current_stream().synchronize()
            return ad.explain(op, **call).backend, results

    with concurrent.futures.ThreadPoolExecutor(len(work)) as pool:
        jobs = [pool.submit(functools.partial(repeat, *pair)) for pair in work]
    for job, (_, backend), result in zip(jobs, work, wanted, strict=True):
        assert job.result()[0] == backend
        assert_same(job.result()[1], [result] * 25)


WITH_LENGTHS = [pair for pair in KERNELS if pair[0] not in ("floyd", "sliding_chunk_2d")]


@pytest.mark.parametrize(("op", "backend"), WITH_LENGTHS)
def test_values_out_of_range_are_clamped_or_on_request_refused(op, backend, monkeypatch):
    wild, tame = out_of_range(op, gpu_call(op, backend))
    assert_same(step(op, wild), step(op, tame))
    monkeypatch.setenv("ATTN_DISPATCH_CHECK", "1")
    with pytest.raises(ad.InvalidInputError, match="holds"):
        ad.call(op, **wild)


@pytest.mark.parametrize(("op", "backend"), [pair for pair in KERNELS if pair[0] != "split_k"])
def test_an_upstream_gradient_from_a_collective(op, backend):
    call = gpu_call(op, backend)
    out, *wanted = step(op, call)
    grads = torch.autograd.grad(ad.call(op, **call), leaves(call), AsyncCollectiveTensor(out))
    assert_same(list(grads), wanted)
