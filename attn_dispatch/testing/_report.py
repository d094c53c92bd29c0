"""Outcomes as a table, as Markdown and as JSON."""

import collections
import dataclasses
import json
from collections.abc import Sequence
from typing import Any

from attn_dispatch.testing._matrix import Outcome

FORMAT_VERSION = 1
STATUSES = ("passed", "interpreted", "declined", "no-hardware", "failed")
COLUMNS = ("op", "backend", "device", "direction", "dtypes run", *STATUSES)


def summary(outcomes: Sequence[Outcome]) -> list[list[str]]:
    """One row of `COLUMNS` for each op, backend, device, direction and permission."""
    groups = collections.defaultdict(list)
    for outcome in outcomes:
        cell = outcome.cell
        direction = f"{cell.direction}, {cell.permission}" if cell.permission else cell.direction
        groups[cell.op, cell.backend, cell.device or "-", direction].append(outcome)
    rows = []
    for key, group in groups.items():
        counts = collections.Counter[str](outcome.status for outcome in group)
        dtypes = {o.cell.dtype for o in group if o.status in ("passed", "interpreted")}
        short = sorted(d.replace("bfloat", "bf").replace("float", "fp") for d in dtypes)
        rows.append([*key, " ".join(short), *(str(counts[status] or "") for status in STATUSES)])
    return rows


def notes(outcomes: Sequence[Outcome]) -> list[str]:
    """Each distinct reason for not running, then each failure."""
    ops_by_reason = collections.defaultdict(set)
    for outcome in outcomes:
        if outcome.status in ("declined", "no-hardware"):
            cell = outcome.cell
            who = f"{cell.backend} with {cell.permission}" if cell.permission else cell.backend
            ops_by_reason[outcome.status, who, outcome.reason].add(cell.op)
    skipped = [
        f"{status}: {backend} ({', '.join(sorted(ops))}): {reason}"
        for (status, backend, reason), ops in sorted(ops_by_reason.items())
    ]
    return skipped + [f"failed: {o.cell}: {o.reason}" for o in outcomes if o.status == "failed"]


def as_markdown(outcomes: Sequence[Outcome], environment: dict[str, Any]) -> str:
    facts = [device["name"] for device in environment["devices"] if device["type"] != "cpu"]
    facts += [f"{name} {version}" for name, version in environment["versions"].items()]
    rows = [COLUMNS, ["---"] * len(COLUMNS), *summary(outcomes)]
    lines = [f"| {' | '.join(row)} |" for row in rows]
    remarks = [f"- {note}" for note in notes(outcomes)]
    return "\n".join([f"Run on: {', '.join(facts)}.", "", *lines, "", *remarks, ""])


def as_json(outcomes: Sequence[Outcome], environment: dict[str, Any]) -> str:
    cells = [
        dataclasses.asdict(o.cell) | {"status": o.status, "reason": o.reason} for o in outcomes
    ]
    return json.dumps({"version": FORMAT_VERSION, "environment": environment, "cells": cells})
