"""Time and peak memory of one step."""

from __future__ import annotations

import gc
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

Step = Callable[[], object]
T = TypeVar("T")

FEWEST_REPEATS = 3
MOST_REPEATS = 500
# Writing this many times the size of the L2 cache leaves nothing of the inputs in it.
EVICTION_FACTOR = 4
CPU_EVICTION_BYTES = 64 << 20
# A card that was idle runs above its power limit for a moment, which favours whoever goes first.
WARMING_SECONDS = 0.3


@contextmanager
def collector_paused() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _gpu_times(step: Step, repeats: int, evict: Tensor) -> list[float]:
    marks = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(repeats)]
    stream = torch.cuda.current_stream()
    # An event is created by its first use, which would otherwise fall inside the timed region.
    for _, end in marks:
        end.record(stream)
    for start, end in marks:
        evict.zero_()
        start.record(stream)
        step()
        end.record(stream)
    torch.cuda.synchronize()
    return [start.elapsed_time(end) for start, end in marks]


def _cpu_times(step: Step, repeats: int, evict: Tensor) -> list[float]:
    times = []
    for _ in range(repeats):
        evict.zero_()
        start = time.perf_counter()
        step()
        times.append((time.perf_counter() - start) * 1e3)
    return times


def _stopwatch(device: str) -> Callable[[Step, int], list[float]]:
    """A function that repeats a step on a cold cache, and gives each time in milliseconds."""
    if device == "cuda":
        times = _gpu_times
        size = EVICTION_FACTOR * torch.cuda.get_device_properties(device).L2_cache_size
    else:
        times, size = _cpu_times, CPU_EVICTION_BYTES
    evict = torch.empty(size // 4, dtype=torch.int32, device=device)
    return partial(times, evict=evict)


def _samples(
    times: Callable[[Step, int], list[float]], step: Step, seconds: float, fewest: int
) -> list[float]:
    start = time.perf_counter()
    samples = times(step, fewest)
    each = (time.perf_counter() - start) / fewest
    more = min(MOST_REPEATS, int(seconds / each)) - fewest
    return samples + times(step, more) if more > 0 else samples


def median_ms(step: Step, device: str, seconds: float) -> tuple[float, int]:
    """The median time of a warm `step` on a cold cache, and how many repeats fitted `seconds`."""
    times = _stopwatch(device)
    with collector_paused():
        samples = _samples(times, step, seconds, FEWEST_REPEATS)
    return statistics.median(samples), len(samples)


def medians_in_turns(steps: Sequence[Step], device: str, seconds: float) -> list[tuple[float, int]]:
    """As `median_ms` for each of `steps`, which take turns on a warm device."""
    times = _stopwatch(device)
    samples: list[list[float]] = [[] for _ in steps]
    with collector_paused():
        if device == "cuda":
            _samples(times, steps[0], WARMING_SECONDS, 1)
        for _ in range(FEWEST_REPEATS):
            for step, own in zip(steps, samples, strict=True):
                own += _samples(times, step, seconds / FEWEST_REPEATS, 1)
    return [(statistics.median(own), len(own)) for own in samples]


def peak_bytes(step: Step, device: str) -> int:
    """The most memory that one `step` adds, its results included."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        # Requested bytes leave out the allocator's rounding, which depends on what ran before.
        before: int = torch.cuda.memory_stats()["requested_bytes.all.current"]
        with collector_paused():
            step()
        return int(torch.cuda.memory_stats()["requested_bytes.all.peak"]) - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        step()
    assert profile.kineto_results is not None
    changes = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    held = peak = 0
    for event in sorted(changes, key=lambda event: event.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak


def captured(forward: Callable[[], T]) -> Callable[[], T]:
    """A warm `forward` as the replay of a CUDA graph."""
    graph = torch.cuda.CUDAGraph()
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        forward()
    with torch.cuda.graph(graph, stream=side):
        out = forward()

    # The graph reads and writes tensors that only `forward` may be keeping alive.
    def replay(_owner: object = forward) -> T:
        graph.replay()
        return out

    return replay
