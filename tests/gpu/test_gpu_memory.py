"""Huge tensors, running out of memory, and leaks. These want the card to themselves."""

import gc
import itertools
import sys

import pytest
import torch
from gpu_calls import KERNELS, assert_same, every_kernel, gpu_call, step

import attn_dispatch as ad

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def _release_memory():
    yield
    gc.collect()
    torch.cuda.empty_cache()


def with_batch(op, call, batch):
    """Zeros, and the call's own data in the last rows."""
    grown = dict(call)
    for name in ad._select.registry.op_spec(op).names("value"):
        small = call[name].detach()
        grown[name] = small.new_zeros(batch, *small.shape[1:])
        grown[name][-len(small) :] = small
        grown[name].requires_grad_(call[name].requires_grad)
    return grown


@every_kernel
def test_tensors_past_2_to_the_31_elements(op, backend):
    if torch.cuda.mem_get_info()[0] < 55 << 30:
        pytest.skip("needs 55 GiB of free GPU memory")
    call = gpu_call(op, backend, "plain")
    largest = max(call[name][0].numel() for name in ad._select.registry.op_spec(op).names("value"))
    wanted = step(op, call)
    results = step(op, with_batch(op, call, 2**31 // largest + 9))
    assert_same([result[-len(call["q"]) :] for result in results], list(wanted))
    assert not any(result[: -len(call["q"])].any() for result in results)


@every_kernel
def test_the_call_after_running_out_of_memory_works(op, backend):
    call = gpu_call(op, backend, "plain")
    wanted = step(op, call)
    values = ad._select.registry.op_spec(op).names("value")
    batch = 2**39 // call["q"][0].numel()
    huge = {name: call[name][:1].expand(batch, *call[name].shape[1:]) for name in values}
    with pytest.raises((torch.OutOfMemoryError, ad.NoBackendError)):
        ad.call(op, **(call | huge))
    large = with_batch(op, call, 2000)
    torch.cuda.empty_cache()
    # Room for the output alone, so that the failure comes in the middle of the work.
    room = torch.cuda.memory_reserved() + (0 if op == "split_k" else 1.2 * large["q"].nbytes)
    torch.cuda.set_per_process_memory_fraction(room / torch.cuda.mem_get_info()[1])
    try:
        with pytest.raises(torch.OutOfMemoryError):
            _kept = [step(op, large) for _ in range(100)]
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert_same(step(op, call), wanted)


def test_ten_thousand_calls_with_changing_shapes_leak_nothing(monkeypatch):
    monkeypatch.setattr(ad._runtime.cache, "CAPACITY", 140)
    ad._select.registry.changed()
    calls = itertools.cycle([(op, gpu_call(op, backend, "plain")) for op, backend in KERNELS])

    def run(numbers):
        for number, (op, call) in zip(numbers, calls, strict=False):
            step(op, with_batch(op, call, 2 + number % 50) | {"scale": 1 / (number // 700 + 5)})
        gc.collect()
        return torch.cuda.memory_allocated(), sys.getallocatedblocks()

    device_before, host_before = run(range(700))
    device_after, host_after = run(range(700, 11200))
    assert device_after == device_before
    assert host_after - host_before < 5000  # Well under one object for each call.
