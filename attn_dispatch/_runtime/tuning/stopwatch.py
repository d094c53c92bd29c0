"""Times kernels in turns, until their order is clear."""

import math
import statistics
import time
from collections.abc import Callable, Mapping
from typing import TypeVar

import torch

from attn_dispatch._select.table import Timing

K = TypeVar("K")
Step = Callable[[], object]

# A turn is a burst of calls, whose median is one sample.
_TURN_MS, _MOST_CALLS = 5.0, 7
_ROUNDS_FOR_A_CLEAR_LOSER, _CLEARLY_SLOWER = 3, 1.5
_FEWEST_ROUNDS, _MOST_ROUNDS = 7, 61
_QUIET, _SECONDS = 0.004, 1.0
# A longer wait for the host is a kernel that reads from the GPU, and no head start would hide it.
_LONGEST_HIDDEN_MS = 2.0
_FASTEST_BYTES_PER_MS = 4e9


class Stopwatch:
    """Gives the milliseconds that a call takes on the device and on the host."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._eviction = None
        if device.type == "cuda":
            cache = getattr(torch.cuda.get_device_properties(device), "L2_cache_size", 0)
            size = 2 * max(cache, 32 << 20)
            self._eviction = torch.empty(size // 4, dtype=torch.int32, device=device)

    def wait(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()
        elif self._device.type != "cpu":
            torch.accelerator.synchronize(self._device)

    def turn(self, step: Step, last: tuple[float, float] | None) -> tuple[float, float]:
        """One sample. `last` is the one before it."""
        calls = 1 if last is None else min(_MOST_CALLS, math.ceil(_TURN_MS / max(*last, 1e-3)))
        self.wait()
        if self._eviction is None:
            times = [self._by_the_clock(step) for _ in range(calls)]
        else:
            times = self._by_events(step, calls, last[1] if last else 0.0)
        device, host = map(statistics.median, zip(*times, strict=True))
        return device, host

    def _by_the_clock(self, step: Step) -> tuple[float, float]:
        start = time.perf_counter()
        step()
        launched = time.perf_counter()
        self.wait()
        return (time.perf_counter() - start) * 1e3, (launched - start) * 1e3

    def _by_events(self, step: Step, calls: int, host_ms: float) -> list[tuple[float, float]]:
        assert self._eviction is not None
        stream = torch.cuda.current_stream(self._device)
        # Clearing the cache also keeps the GPU busy, until the host has launched the whole call.
        head_start = 2 * min(host_ms, _LONGEST_HIDDEN_MS) + 0.02
        fills = math.ceil(head_start * _FASTEST_BYTES_PER_MS / self._eviction.nbytes)
        marks = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(calls)]
        for _, end in marks:
            end.record(stream)  # An event is created by its first use.
        hosts = []
        for start, end in marks:
            for _ in range(fills):
                self._eviction.zero_()
            start.record(stream)
            began = time.perf_counter()
            step()
            hosts.append((time.perf_counter() - began) * 1e3)
            end.record(stream)
        self.wait()
        return [(a.elapsed_time(b), host) for (a, b), host in zip(marks, hosts, strict=True)]


def _timing(samples: list[tuple[float, float]], host_time: bool) -> Timing:
    on_device, on_host = zip(*samples, strict=True)
    device_ms, host_ms = statistics.median(on_device), statistics.median(on_host)
    ms, counted = (
        (host_ms, on_host) if host_time and host_ms > device_ms else (device_ms, on_device)
    )
    # Two standard errors of a median, from a spread that an outlier does not move.
    noise_ms = 3.7 * statistics.median(abs(t - ms) for t in counted) / math.sqrt(len(counted))
    return Timing("timed", "", *(float(f"{t:.5g}") for t in (ms, device_ms, host_ms, noise_ms)))


def race(
    watch: Stopwatch,
    steps: Mapping[K, Step],
    host_time: bool,
    failure: Callable[[Exception], Timing],
) -> dict[K, Timing]:
    """The steps are warm. `failure` describes an error from one of them."""
    samples: dict[K, list[tuple[float, float]]] = {key: [] for key in steps}
    last: dict[K, tuple[float, float]] = {}
    timings: dict[K, Timing] = {}
    running, deadline = list(steps), time.perf_counter() + _SECONDS
    for done in range(_MOST_ROUNDS + 1):
        for key in list(running):
            try:
                last[key] = watch.turn(steps[key], last.get(key))
            except Exception as error:
                timings[key] = failure(error)
                running.remove(key)
                continue
            if done:  # The first round only finds out how long a turn should be.
                samples[key].append(last[key])
                timings[key] = _timing(samples[key], host_time)
        running.reverse()  # A card slows as it warms, which favours whoever goes first.
        if done and len(steps) == 1 and time.perf_counter() > deadline:
            break
        if done >= _ROUNDS_FOR_A_CLEAR_LOSER and running:
            bar = _CLEARLY_SLOWER * min(timings[key].ms for key in running)
            fastest = {k: min(max(s) if host_time else s[0] for s in samples[k]) for k in running}
            running = [key for key in running if fastest[key] <= bar or timings[key].ms <= bar]
            quiet = all(timings[key].noise_ms <= _QUIET * timings[key].ms for key in running)
            enough = done >= _FEWEST_ROUNDS and (quiet or time.perf_counter() > deadline)
            if enough or len(running) == 1:
                break
    return timings
