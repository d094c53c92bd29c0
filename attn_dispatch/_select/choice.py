"""What selection finds: a verdict on each kernel, and the choice."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from attn_dispatch._contract.kernel import Direction, Kernel, KernelId, Problem
from attn_dispatch._select.table import Contender, Entry, Subject, Timing


@dataclass(frozen=True)
class Verdict:
    """One kernel's answer to a problem. It is eligible when there are no reasons."""

    # `backend`, `direction`, `reasons`, `caveat` and `ms` are public; the rest serves the selector.
    backend: str
    direction: Direction
    reasons: tuple[str, ...] = ()
    """Why the kernel declined."""
    kernel: Kernel | None = None
    rank: int = 0
    suits_device: bool = False
    """Made for the problem's device, whatever else stands in its way."""
    broken: bool = False
    """It could have served, but its plugin or software does not work."""
    identity: KernelId | None = None
    caveat: str = ""
    """The reason that came with an eligible kernel's rank."""
    timing: Timing | None = None

    @property
    def ms(self) -> float | None:
        """Its time in the tuning table, if that has one for the call."""
        return self.timing.ms if self.timing and self.timing.status == "timed" else None

    @property
    def label(self) -> str:
        return self.identity.label if self.identity else self.backend


class Tuning(NamedTuple):
    """What the table in force has on a call."""

    subject: Subject
    candidates: Mapping[Contender, Verdict]
    """The kernels that could run, in the default order."""
    entry: Entry | None
    misfit: str
    """Why the nearest entry was passed over."""
    changes: tuple[str, ...] = ()
    """Where the entry leads away from the default choice."""

    def __str__(self) -> str:
        if self.entry is None:
            return f"an entry is passed over: {self.misfit}" if self.misfit else "no entry"
        notes = [f"timed on {self.subject.device}"]
        if self.entry.flops:
            notes.append(f"with {self.entry.flops:.3g} useful FLOPs in the forward")
        if self.entry.subject.layout != self.subject.layout:
            notes.append("in another memory layout")
        if not self.entry.host_time:
            notes.append("without the host's time")
        decision = f"chose {' and '.join(self.changes)}" if self.changes else "keeps the default"
        return f"the table {decision}; {', '.join(notes)}"


@dataclass(frozen=True)
class Choice:
    """What `explain` returns. Printing it shows every verdict."""

    problem: Problem
    verdicts: tuple[Verdict, ...]
    """One for each kernel that was considered."""
    forward: Verdict | None
    """The chosen kernel's, or None. So is `backward`."""
    backward: Verdict | None
    remark: str = ""
    """How the op understood the call."""
    tuning: Tuning | None = None
    """None without a table."""

    @property
    def backend(self) -> str | None:
        """The forward's backend, or None if nothing can serve the call."""
        return self.forward.backend if self.forward else None

    @property
    def backward_backend(self) -> str | None:
        """The backward's backend; None also when no gradient is wanted."""
        return self.backward.backend if self.backward else None

    @property
    def capturable(self) -> bool:
        """Whether every chosen kernel says that it can be replayed from a CUDA graph."""
        return all(v.kernel.capturable for v in (self.forward, self.backward) if v and v.kernel)

    def outcome(self, verdict: Verdict) -> str:
        """A verdict in words: chosen, eligible or declined, with the reasons and any time."""
        standing = self._standing(verdict)
        return f"{standing}; {verdict.timing}" if verdict.timing else standing

    def _standing(self, verdict: Verdict) -> str:
        chosen = verdict is self.forward or verdict is self.backward
        if verdict.reasons and not chosen:
            return "declined: " + "; ".join(verdict.reasons)
        standing = "chosen" if chosen else "eligible"
        return f"{standing}, but {verdict.caveat}" if verdict.caveat else standing

    @property
    def summary(self) -> str:
        """The call in one line: op, device, dtype, shape and options."""
        problem = self.problem
        facts = [
            str(problem.dtype),
            f"shape {list(problem.args[0].shape)}",
            *sorted(problem.options | problem.permissions),
        ]
        remark = f"; {self.remark}" if self.remark else ""
        return f"{problem.op} on {problem.device}: {', '.join(facts)}{remark}"

    def __str__(self) -> str:
        lines = [f"  {v.direction} {v.label}: {self.outcome(v)}" for v in self.verdicts]
        if self.tuning is not None:
            lines.append(f"  tuning: {self.tuning}")
        return "\n".join([self.summary, *lines])


def pairs(forward: Verdict | None, backward: Verdict) -> bool:
    if backward.reasons or backward.kernel is None:
        return False
    if forward and forward.kernel and forward.kernel.private_lse:
        return backward.kernel.private_lse and backward.backend == forward.backend
    return not backward.kernel.private_lse
