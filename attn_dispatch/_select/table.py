"""Measured times of kernels, and which of them apply to a call."""

import functools
import hashlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Literal, NamedTuple

from attn_dispatch._contract.kernel import Direction

Status = Literal["timed", "skipped", "failed"]


class Contender(NamedTuple):
    """A kernel, with the versions that bear on its speed."""

    direction: Direction
    label: str
    software: tuple[tuple[str, str], ...]


class Subject(NamedTuple):
    """What is timed. A table has one entry for each."""

    device: str
    problem: str
    layout: str
    """An entry for another layout serves too, where there is none for this one."""
    contenders: tuple[Contender, ...]
    """Sorted."""


class Timing(NamedTuple):
    """How one kernel fared. Times are in milliseconds."""

    status: Status
    reason: str = ""
    """Why it was skipped, or how it failed."""
    ms: float = 0.0
    """What counts: the longer of the next two, or the first alone."""
    device_ms: float = 0.0
    host_ms: float = 0.0
    noise_ms: float = 0.0

    def __str__(self) -> str:
        if self.status != "timed":
            return f"{'not timed' if self.status == 'skipped' else 'not trusted'}: {self.reason}"
        bound = f", host-bound (device {self.device_ms:.3g})" if self.ms > self.device_ms else ""
        return f"{self.ms:.4g} ms +- {self.noise_ms / (self.ms or 1):.1%}{bound}"


class Entry(NamedTuple):
    subject: Subject
    timings: tuple[Timing, ...]
    """One for each contender."""
    flops: int
    """The useful work of the data that was timed; 0 if unknown."""
    host_time: bool
    """Whether the host's time counted."""

    def timing(self, contender: Contender) -> Timing:
        return self.timings[self.subject.contenders.index(contender)]

    def is_much_lighter_than(self, flops: int) -> bool:
        return flops > 2 * self.flops


def _misfits(
    timed: Subject, wanted: Subject, present: Collection[tuple[str, str]]
) -> Iterator[str]:
    if timed.device != wanted.device:
        yield f"it was timed on {timed.device}"
        return
    software = {(c.direction, c.label): dict(c.software) for c in timed.contenders}
    for direction, label in software:
        if (direction, label) not in present:
            yield f"the {direction} on {label} is gone"
    for direction, label, versions in wanted.contenders:
        if (then := software.get((direction, label))) is None:
            yield f"it has no time for the {direction} on {label}"
            continue
        now = dict(versions)
        for name in sorted(then.keys() | now.keys()):
            if then.get(name) != now.get(name):
                yield f"it was timed with {name} {then.get(name)}, not {now.get(name)}"


class Table:
    """It never changes, so a backward that chooses again finds what its forward found."""

    def __init__(self, read: Callable[[], Iterable[Entry]] = tuple) -> None:
        """`read` runs when the entries are first needed, and again if it raised."""
        self._read = read

    @functools.cached_property
    def entries(self) -> Mapping[Subject, Entry]:
        return {entry.subject: entry for entry in self._read()}

    @functools.cached_property
    def digest(self) -> str:
        text = repr(sorted(self.entries.values()))
        return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()

    def extended(self, entries: Iterable[Entry]) -> "Table":
        together = (*self.entries.values(), *entries)
        return Table(lambda: together)

    @functools.cached_property
    def _by_problem(self) -> Mapping[str, list[Entry]]:
        found: dict[str, list[Entry]] = {}
        for entry in sorted(self.entries.values()):
            found.setdefault(entry.subject.problem, []).append(entry)
        return found

    def look_up(
        self, wanted: Subject, present: Collection[tuple[str, str]]
    ) -> tuple[Entry | None, str]:
        """The entry that fits best, or else why the nearest was passed over, if there is one.

        `present` has the direction and label of each kernel that the op has, eligible or not.
        """

        def distance(entry: Entry) -> tuple[int, ...]:
            timed = entry.subject
            misfits = len(set(_misfits(timed, wanted, present)))
            other_device, other_layout = (
                timed.device != wanted.device,
                timed.layout != wanted.layout,
            )
            return other_device, misfits, other_layout, len(timed.contenders)

        nearest = min(self._by_problem.get(wanted.problem, ()), key=distance, default=None)
        if nearest is None:
            return None, ""
        causes = "; ".join(dict.fromkeys(_misfits(nearest.subject, wanted, present)))
        return None if causes else nearest, causes
