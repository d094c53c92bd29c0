"""`tune` and `load_tuning`."""

import collections
import contextlib
import os
import sys
import threading
import time
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from attn_dispatch._contract import checks
from attn_dispatch._contract.errors import BackendWarning, InvalidInputError
from attn_dispatch._contract.tensors import capturing
from attn_dispatch._runtime.binding import Call
from attn_dispatch._runtime.plan import Plan, Saved
from attn_dispatch._runtime.planning import find_plan
from attn_dispatch._select import notices, registry, table_file
from attn_dispatch._select.table import Entry, Subject, Table

PathLike = str | os.PathLike[str]

_MOST_ATTEMPTS = 3


@dataclass(eq=False)
class _Block:
    """One `with tune():`."""

    path: Path | None
    host_time: bool
    progress: bool
    loaded: frozenset[Entry]
    """What the file held at the start."""
    met: dict[Subject, Entry] = field(default_factory=dict)
    """The entries of its calls, with those that were timed again and are not yet in force."""
    unsaved: dict[Subject, Entry] = field(default_factory=dict)
    attempts: collections.Counter[Subject] = field(default_factory=collections.Counter)
    captured: set[Subject] = field(default_factory=set)

    def note(self, entry: Entry) -> None:
        is_new = self.met.get(entry.subject) != entry and entry not in self.loaded
        self.met[entry.subject] = entry
        if is_new:
            self.unsaved[entry.subject] = entry
            # So that a run that is killed keeps its times. The block's end reports a failure.
            with contextlib.suppress(InvalidInputError, OSError):
                self.save()

    def save(self) -> None:
        if self.path is not None and self.unsaved:
            table_file.merge(self.path, self.unsaved.values())
        self.unsaved.clear()

    def say(self, text: str) -> None:
        if self.progress:
            print(f"attn_dispatch: {text}", file=sys.stderr, flush=True)


_blocks: list[_Block] = []
_deferred: dict[Subject, Entry] = {}
"""Entries that come into force when the last block ends. A checkpoint's recomputation must get the
kernel that its forward got, so a choice that a block has used stays for the rest of it."""
_turn = threading.RLock()
"""Held while kernels are timed, which keeps other threads' calls off the device."""
_in_trial = False


def _path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike) or not isinstance(os.fspath(path), str) or not path:
        raise checks.wrong("path", f"is {checks.shown(path)}", "the name of a file, or None")
    return Path(path).expanduser().absolute()


def _extend_table(entries: Iterable[Entry]) -> None:
    with registry.lock:
        table = registry.catalog().table
        if new := [entry for entry in entries if table.entries.get(entry.subject) != entry]:
            registry.update(table=table.extended(new))


def load_tuning(path: PathLike | None) -> None:
    """Choose kernels by the times in this file, in every thread, eager or compiled.

    It replaces the table in force, also one from ATTN_DISPATCH_TUNING. None unloads.

    Raises:
        InvalidInputError: the file is missing, damaged or newer. The table in force stays.
    """
    entries = [] if path is None else table_file.read(_path(path))
    with _turn, registry.lock:
        _deferred.clear()
        registry.update(table=Table(lambda: entries))


@contextlib.contextmanager
def tune(
    path: PathLike | None = None, *, host_time: bool = True, progress: bool = True
) -> Iterator[None]:
    """Within the block, in every thread, time the eligible kernels on each new problem.

    The best then runs, also after the block. Inputs, gradients and random state stay as they are.
    Wrap compiled code from outside.

    Args:
        path: A file whose entries are loaded, and into which the new ones are merged.
        host_time: Whether a call costs at least the time that the host takes to launch it. Turn it
            off for a model that will be replayed from CUDA graphs.
        progress: Whether to report each problem on stderr.

    Raises:
        InvalidInputError: the file is damaged or newer. It is left as it is.
    """
    file = None if path is None else _path(path)
    host_time, progress = checks.flag("host_time", host_time), checks.flag("progress", progress)
    known = [] if file is None else table_file.merge(file, ())
    block = _Block(file, host_time, progress, frozenset(known))
    with _turn, registry.lock:
        _extend_table(known)
        _blocks.append(block)
        registry.update(measuring=True)
    try:
        yield
    finally:
        with _turn, registry.lock:
            _blocks.remove(block)
            if not _blocks:
                registry.update(measuring=False)
                _extend_table(_deferred.values())
                _deferred.clear()
        block.save()


def _replanned(plan: Plan, call: Call, backward_only: bool) -> Plan:
    """The plan under the table that is in force by now."""
    catalog = plan.conditions.catalog._replace(table=registry.catalog().table)
    return find_plan(call, plan.conditions._replace(catalog=catalog), backward_only)


def _flops(plan: Plan, args: Any) -> int:
    return int(plan.spec.flops(args)) if plan.spec.flops else 0


def _is_outdated(entry: Entry, plan: Plan, args: Any, host_time: bool) -> bool:
    if entry.host_time != host_time:
        return True
    # A call's cost may hang on its masks and lengths, which a choice cannot wait to read.
    patterns = (getattr(args, name) for name in plan.spec.names("mask", "index"))
    depends_on_data = any(isinstance(pattern, Tensor) for pattern in patterns)
    return depends_on_data and entry.is_much_lighter_than(_flops(plan, args))


def _warn(text: str) -> None:
    warnings.warn(f"attn_dispatch: {text}", BackendWarning, stacklevel=notices.callers_level())


def _measure(plan: Plan, call: Call, args: Any, saved: Saved | None) -> None:
    # Only a program that tunes pays for this import.
    from attn_dispatch._runtime.tuning.trial import Inconclusive, Trial

    global _in_trial
    block, tuning, summary = _blocks[-1], plan.choice.tuning, plan.choice.summary
    assert tuning is not None
    subject, flops, start = tuning.subject, _flops(plan, args), time.perf_counter()
    block.say(f"timing {len(subject.contenders)} kernels for {summary}")
    _in_trial = True
    try:
        timings = Trial(plan, call, args, flops, saved).run(block.host_time)
    except Inconclusive as cause:
        block.attempts[subject] += 1
        _warn(f"{summary} was not tuned: {cause}")
        return
    finally:
        _in_trial = False
    entry = Entry(
        subject, tuple(map(timings.__getitem__, subject.contenders)), flops, block.host_time
    )
    # After an attempt that failed, the call ran all the same.
    served = {subject, tuning.entry.subject} if tuning.entry else {subject}
    if any(b.attempts[subject] or served & b.met.keys() for b in _blocks):
        _deferred[subject] = entry
    else:
        _extend_table([entry])
    for open_block in _blocks:
        open_block.note(entry)
    outcomes = {c: f"{c.direction} on {c.label}: {timings[c]}" for c in tuning.candidates}
    block.say("\n  ".join([f"done in {time.perf_counter() - start:.1f} s", *outcomes.values()]))
    for contender, outcome in outcomes.items():
        if timings[contender].status == "failed":
            _warn(f"{summary}: the {outcome}")


def tuned(plan: Plan, call: Call, saved: Saved | None = None) -> Plan:
    """The plan to run within a block, once its kernels are timed.

    `saved` comes with a backward that stands alone.
    """
    with _turn:
        if _in_trial or not _blocks or plan.choice.tuning is None:  # A kernel may itself call us.
            return plan
        plan = _replanned(plan, call, saved is not None)
        block, tuning = _blocks[-1], plan.choice.tuning
        assert tuning is not None
        subject, entry = tuning.subject, _deferred.get(tuning.subject, tuning.entry)
        if capturing(plan.device):
            if entry is None and subject not in block.captured:
                block.captured.add(subject)
                block.say(f"not timing {plan.choice.summary}: a CUDA graph is being captured")
            return plan
        # A seed of our own, so that none is drawn.
        seed = torch.ones(1, dtype=torch.int64, device=plan.device)
        args = plan.args(tuple(call.named.values()), seed)
        if saved is not None:
            plan.check_saved(out=saved[0], lse=saved[1], grad_out=saved[2], grad_lse=saved[3])
        if (
            entry is not None
            and entry.subject.layout == subject.layout
            and not _is_outdated(entry, plan, args, block.host_time)
        ):
            for open_block in _blocks:
                open_block.note(entry)
        elif block.attempts[subject] < _MOST_ATTEMPTS:
            _measure(plan, call, args, saved)
        return _replanned(plan, call, saved is not None)
