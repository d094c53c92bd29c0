"""The results file: its format, and writing, reading and merging it."""

from __future__ import annotations

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Literal

from attn_dispatch._contract.files import replacing

FORMAT_VERSION = 1

AUTO = "auto"
"""The contender that leaves the choice of backend to attn_dispatch."""

RENAMED_PEERS = {("split_k", "cudnn"): "cudnn-sdpa"}
"""Today's names, by op and former name. Stored files and `--backend` may use either."""

Status = Literal["ok", "declined", "missing", "failed"]


@dataclass(frozen=True)
class Row:
    """One contender on one workload in one mode."""

    op: str
    workload: str
    mode: str
    contender: str
    status: Status = "ok"
    reason: str | None = None
    ms: float | None = None
    repeats: int | None = None
    peak_bytes: int | None = None
    flops: int | None = None
    moved_bytes: int | None = None
    error: float | None = None
    """The largest relative error of the output and the gradients."""
    chose: str | None = None
    """For `AUTO`, the backends chosen. Without `ms`, that backend's own row is the measurement."""
    run: int = 0
    """Its index in `Results.runs`."""
    approximate: bool | None = None
    """Where the workload allows 8 bits: whether the contender used them."""

    @property
    def key(self) -> tuple[str, str, str, str]:
        return self.op, self.workload, self.mode, self.contender

    @property
    def tflops(self) -> float | None:
        return self.flops / self.ms / 1e9 if self.flops and self.ms else None

    @property
    def terabytes_per_second(self) -> float | None:
        return self.moved_bytes / self.ms / 1e9 if self.moved_bytes and self.ms else None


@dataclass(frozen=True)
class Run:
    command: str
    date: str
    versions: dict[str, str]
    backends: list[str]
    """The contenders that are attn_dispatch's backends rather than peers."""


@dataclass
class Results:
    device_type: str
    device: str
    runs: list[Run]
    rows: list[Row] = field(default_factory=list)

    def is_ours(self, contender: str) -> bool:
        return contender == AUTO or any(contender in run.backends for run in self.runs)

    def find(self, op: str, workload: str, mode: str, contender: str) -> Row | None:
        """The row that holds this contender's measurement, or its reason for having none."""
        row = next((r for r in self.rows if r.key == (op, workload, mode, contender)), None)
        if row is not None and row.ms is None and row.chose is not None:
            return self.find(op, workload, mode, row.chose)
        return row

    def to_json(self) -> str:
        """JSON with one row to a line."""
        head = {"version": FORMAT_VERSION, **asdict(self)}
        lines = [
            json.dumps({name: value for name, value in row.items() if value is not None})
            for row in head.pop("rows")
        ]
        rows = ",".join(f"\n  {line}" for line in lines)
        return json.dumps(head, indent=1).removesuffix("\n}") + f',\n "rows": [{rows}\n ]\n}}\n'

    def save(self, path: Path) -> None:
        """Replaces `path` in one step, so that a run cut short leaves a whole file."""
        with replacing(path) as draft:
            draft.write_text(self.to_json())


def load(path: Path) -> Results:
    data = json.loads(path.read_text())
    version = data.get("version") if isinstance(data, dict) else None
    if version != FORMAT_VERSION:
        raise ValueError(f"{path} has format version {version}; expected {FORMAT_VERSION}")
    runs, rows = [Run(**run) for run in data["runs"]], [Row(**row) for row in data["rows"]]
    rows = [replace(r, contender=RENAMED_PEERS.get((r.op, r.contender), r.contender)) for r in rows]
    return Results(data["device_type"], data["device"], runs, rows)


def merge(parts: Iterable[Results]) -> Results:
    """The rows of runs on one kind of device. A later row replaces an earlier one."""
    first, *others = parts
    runs, rows = list(first.runs), {row.key: row for row in first.rows}
    for part in others:
        if part.device != first.device:
            raise ValueError(f"cannot merge results from {first.device} and from {part.device}")
        rows |= {row.key: replace(row, run=row.run + len(runs)) for row in part.rows}
        runs += part.runs
    return Results(first.device_type, first.device, runs, list(rows.values()))
