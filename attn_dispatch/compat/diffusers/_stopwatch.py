"""Times attention against the rest of a model, without waiting for the device."""

import statistics
import time
from typing import Any

import torch

_MOST_LAPS = 4096


def mark(device: torch.device) -> Any:
    if device.type == "cpu":
        return time.perf_counter()
    event = torch.Event(device, enable_timing=True)
    event.record(torch.accelerator.current_stream(device))
    return event


def _between(start: Any, end: Any) -> float:
    if isinstance(start, float):
        return float(end - start)
    end.synchronize()
    return float(start.elapsed_time(end))


class Stopwatch:
    def __init__(self) -> None:
        self._laps: list[tuple[Any, Any, Any, Any]] = []
        self._last: Any = None, None

    def lap(self, place: Any, previous: Any, entered: Any, started: Any, ended: Any) -> None:
        """One layer's marks. It counts if the layer before it, `previous`, was the last to come."""
        if self._last[0] == previous and len(self._laps) < _MOST_LAPS:
            self._laps.append((self._last[1], entered, started, ended))
        self._last = place, ended

    def attention_share(self) -> float | None:
        """The median, so that warming up does not count."""
        times = [(_between(*lap[:2]), _between(*lap[2:])) for lap in self._laps]
        shares = [attention / (rest + attention) for rest, attention in times if attention > 0]
        return round(statistics.median(shares), 4) if shares else None
