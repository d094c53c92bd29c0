"""Results and verdicts as cells of text, for the terminal and for the generated page."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from attn_dispatch.bench.bars import HIGHER_IS_BETTER, Verdict
from attn_dispatch.bench.results import AUTO, Results, Row
from attn_dispatch.bench.workloads import DENSE, SIXTEEN_BITS, YARDSTICKS


class Table(NamedTuple):
    header: tuple[str, ...]
    rows: list[tuple[str, ...]]


def markdown(table: Table) -> str:
    lines = (table.header, ("---",) * len(table.header), *table.rows)
    return "\n".join(f"| {' | '.join(c.replace('|', '/') for c in line)} |" for line in lines)


def best_peer(results: Results, row: Row) -> Row | None:
    """The fastest other library on the same workload in the same mode."""
    peers = [
        other
        for other in results.rows
        if other.key[:3] == row.key[:3]
        and other.ms is not None
        and not results.is_ours(other.contender)
        and other.contender not in YARDSTICKS
    ]
    return min(peers, key=lambda peer: peer.ms or 0, default=None)


def speedup(results: Results, row: Row) -> float | None:
    peer = best_peer(results, row)
    return peer.ms / row.ms if peer and peer.ms and row.ms else None


def headline_rows(results: Results) -> list[Row]:
    """For each workload and mode, the automatic choice, or without one our fastest backend."""
    rows = []
    for group in dict.fromkeys(row.key[:3] for row in results.rows):
        ours = [
            r for r in results.rows if r.key[:3] == group and r.ms and results.is_ours(r.contender)
        ]
        row = results.find(*group, AUTO) or min(ours, key=lambda r: r.ms or 0, default=None)
        if row is not None and speedup(results, row) is not None:
            rows.append(row)
    return rows


def figure(value: float) -> str:
    return f"{value:.0f}" if value >= 99.95 else f"{value:#.3g}"


def _time(ms: float) -> str:
    return f"{figure(ms * 1e3)} us" if ms < 1 else f"{figure(ms)} ms"


def memory(size: int | None) -> str:
    if size is None:
        return ""
    return f"{figure(size / 2**30)} GiB" if size >= 2**30 else f"{figure(size / 2**20)} MiB"


def _rate(row: Row) -> str:
    # Decoding is bound by memory, and the other ops by arithmetic.
    value, unit = (
        (row.terabytes_per_second, "TB/s") if row.op == "split_k" else (row.tflops, "TFLOP/s")
    )
    return "" if value is None else f"{figure(value)} {unit}"


def _standing(results: Results, row: Row) -> str:
    """One of our rows beside the fastest peer or, without one, beside dense attention."""
    if (ratio := speedup(results, row)) is not None:
        return f"{ratio:.2f}x"
    for name in DENSE:
        dense = results.find(*row.key[:3], name)
        if dense and dense.tflops and row.tflops:
            return f"{row.tflops / dense.tflops:.2f}x dense rate"
    return ""


def measurements(results: Results, op: str) -> Table:
    """The timed rows of one op. A star marks the backend that the automatic choice takes."""
    chosen = {(*row.key[:3], row.chose) for row in results.rows if row.chose}
    rows = [row for row in results.rows if row.op == op]
    groups = list(dict.fromkeys(row.key[:3] for row in rows))
    cells: list[tuple[str, ...]] = []
    for row in sorted(rows, key=lambda row: groups.index(row.key[:3])):
        if row.ms is None:
            continue
        name = f"{row.contender} ({row.chose})" if row.chose else row.contender
        cells.append(
            (
                row.workload,
                row.mode,
                f"{name} *" if row.key in chosen or row.chose else name,
                _time(row.ms),
                _rate(row),
                memory(row.peak_bytes),
                _standing(results, row) if results.is_ours(row.contender) else "",
            )
        )
    return Table(("Workload", "Mode", "Contender", "Time", "Rate", "Memory", "vs peers"), cells)


def errors_beside_speed(results: Results) -> Table:
    """The timed rows of the workloads that allow 8 bits."""
    cells: list[tuple[str, ...]] = []
    for row in results.rows:
        if row.approximate is None or row.ms is None:
            continue
        exact = results.find(*row.key[:3], SIXTEEN_BITS)
        gain = f"{exact.ms / row.ms:.2f}x" if exact and exact.ms else ""
        place = (
            row.op,
            f"{row.workload} {row.mode}",
            row.contender,
            "8" if row.approximate else "16",
        )
        cells.append((*place, _time(row.ms), _rate(row), gain, f"{row.error:.4f}"))
    header = ("Op", "Workload", "Contender", "Bits", "Time", "Rate", "vs 16-bit", "Relative error")
    return Table(header, cells)


def absences(results: Results) -> Table:
    """The contenders that gave no figure, one line for each reason."""
    places: dict[tuple[str, ...], list[str]] = {}
    for row in results.rows:
        if row.status != "ok":
            cause = (row.op, row.contender, f"{row.status}: {row.reason}")
            places.setdefault(cause, []).append(f"{row.workload} {row.mode}")
    cells: list[tuple[str, ...]] = [(*cause, ", ".join(at)) for cause, at in places.items()]
    return Table(("Op", "Contender", "Why", "Where"), cells)


def _beside(value: float, limit: float) -> str:
    """With more digits where the usual three would round it to the limit."""
    return f"{value:#.5g}" if float(figure(value)) == limit else figure(value)


def _bar_cells(verdict: Verdict) -> tuple[str, ...]:
    bar = verdict.bar
    rival = verdict.rival or bar.baseline or " or ".join(bar.rivals)
    what, unit = {
        "speed": (f"speed over {rival}", "x"),
        "time": (f"time over {rival}", "x"),
        "memory": (f"memory over {rival}", "x"),
        "added": (f"time added to {rival}", " us"),
        "rate": ("rate", " TFLOP/s"),
        "relative rate": (f"rate over {rival}", "x"),
    }[bar.measure]
    limit = f"{'≥' if bar.measure in HIGHER_IS_BETTER else '≤'} {bar.limit:g}{unit}"
    outcome = {True: "holds", False: "MISSED", None: "open"}[verdict.holds]
    return (
        bar.op,
        f"{bar.workload} {bar.mode}",
        bar.subject,
        what,
        f"{limit} (aim)" if bar.aim else limit,
        "" if verdict.value is None else f"{_beside(verdict.value, bar.limit)}{unit}",
        f"{outcome} ({verdict.note})" if verdict.note else outcome,
    )


def bars(verdicts: Iterable[Verdict]) -> Table:
    header = ("Op", "Workload", "Backend", "Measure", "Bar", "Measured", "Verdict")
    return Table(header, [_bar_cells(verdict) for verdict in verdicts])
