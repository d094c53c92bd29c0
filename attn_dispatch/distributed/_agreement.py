"""Makes the ranks of a mesh fail together, so that none waits for one that has given up.

Whether it succeeded or failed, a rank's next collective is the same vote.
"""

import contextlib
import hashlib
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from attn_dispatch._contract.errors import InvalidInputError, NoBackendError, describe

_checking = ContextVar("attn_dispatch_ranks_vote", default=True)

# Errors that other ranks raise under the same type; any other becomes a RuntimeError.
_RELAYED = {
    kind.__name__: kind for kind in (InvalidInputError, NoBackendError, NotImplementedError)
}


@contextlib.contextmanager
def unchecked() -> Iterator[None]:
    """Skip the check that all ranks make the same valid call, and with it the wait for the device.

    Every rank must enter the block. Inside it an error is raised only where it arises, and the
    other ranks may then wait until their process group times out.
    """
    token = _checking.set(False)
    try:
        yield
    finally:
        _checking.reset(token)


class _Report(NamedTuple):
    rank: int
    call: Mapping[str, str]
    error_type: str = ""
    error: str = ""


class Agreement:
    """The votes of one call."""

    def __init__(self, op: str, mesh: DeviceMesh, device: torch.device) -> None:
        self.op, self.device = op, device
        # A captured graph cannot read a result back, and its replays would not vote anyway.
        captured = device.type == "cuda" and torch.cuda.is_current_stream_capturing()
        votes = _checking.get() and not captured and device.type != "meta"
        dims = range(mesh.ndim) if votes and mesh.get_coordinate() is not None else ()
        self.groups = [mesh.get_group(dim) for dim in dims if mesh.size(dim) > 1]

    def confirm(self, call: Mapping[str, str]) -> None:
        """Raise unless every rank has got this far with the same call."""
        if not self.groups:
            return
        digest = hashlib.blake2b(repr(call).encode(), digest_size=7).digest()
        lowest, highest = self._vote(1 + int.from_bytes(digest))
        if lowest != highest:
            raise self._complaint(self._collect(_Report(dist.get_rank(), call)))

    @contextlib.contextmanager
    def sharing_failure(self) -> Iterator[None]:
        """An error in the block is also raised by the other ranks' next `confirm`."""
        try:
            yield
        except Exception as error:
            if self.groups and self._vote(0) != (0, 0):
                kind = type(error).__name__
                text = str(error) if kind in _RELAYED else f"{self.op}: {describe(error)}"
                self._collect(_Report(dist.get_rank(), {}, kind, text))
            raise

    def _vote(self, ballot: int) -> tuple[int, int]:
        """The lowest and the highest ballot on the mesh; 0 stands for a failure."""
        extremes = torch.tensor([-ballot, ballot], dtype=torch.int64, device=self.device)
        for group in self.groups:
            dist.all_reduce(extremes, dist.ReduceOp.MAX, group)
        negated, highest = extremes.tolist()
        return -negated, highest

    def _collect(self, own: _Report) -> list[_Report]:
        reports = [own]
        for group in self.groups:
            gathered: list[Any] = [None] * group.size()
            dist.all_gather_object(gathered, reports, group)
            reports = [report for part in gathered for report in part]
        return reports

    def _complaint(self, reports: list[_Report]) -> Exception:
        for report in reports:
            if report.error_type:
                kind = _RELAYED.get(report.error_type, RuntimeError)
                return kind(f"On rank {report.rank}, {report.error}")
        first = reports[0]
        other = next(report for report in reports if report.call != first.call)
        name = next(n for n in (*first.call, *other.call) if first.call.get(n) != other.call.get(n))
        here, there = (f"{r.call.get(name)} on rank {r.rank}" for r in (first, other))
        return InvalidInputError(
            f"{self.op}: `{name}` is {here}, but {there}; expected the same call on every rank. "
            "Arguments describe the whole problem, and `DTensor.from_local` needs `shape` and "
            "`stride` when shards are uneven."
        )
