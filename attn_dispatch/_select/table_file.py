"""The tuning file: reading it, and merging into it from several processes."""

import json
import math
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, get_args

from attn_dispatch._contract.checks import shown
from attn_dispatch._contract.errors import InvalidInputError
from attn_dispatch._contract.files import replacing
from attn_dispatch._contract.kernel import Direction
from attn_dispatch._select.table import Contender, Entry, Status, Subject, Timing

VERSION = 1
KIND = "attn_dispatch tuning"
VARIABLE = "ATTN_DISPATCH_TUNING"
_LOCK_SECONDS = 120
_TIMES = ("ms", "device_ms", "host_ms", "noise_ms")


def _field(record: Any, name: str, *kinds: type, among: tuple[str, ...] = ()) -> Any:
    if not isinstance(record, dict) or name not in record:
        raise ValueError(f"{shown(record)} has no {name!r}")
    value = record[name]
    if (
        type(value) not in kinds
        or (among and value not in among)
        or (type(value) in (int, float) and not 0 <= float(value) < math.inf)
    ):
        raise ValueError(f"{name!r} is {shown(value)}")
    return value


def _kernel(record: Any) -> tuple[Contender, Timing]:
    software = _field(record, "software", dict)
    contender = Contender(
        _field(record, "direction", str, among=get_args(Direction)),
        _field(record, "kernel", str),
        tuple((name, _field(software, name, str)) for name in sorted(software)),
    )
    status = _field(record, "status", str, among=get_args(Status))
    if status != "timed":
        return contender, Timing(status, _field(record, "reason", str))
    return contender, Timing(status, "", *(float(_field(record, n, int, float)) for n in _TIMES))


def _entry(record: Any) -> Entry:
    kernels = dict(sorted(map(_kernel, _field(record, "kernels", list))))
    device, problem, layout = (_field(record, n, str) for n in ("device", "problem", "layout"))
    return Entry(
        Subject(device, problem, layout, tuple(kernels)),
        tuple(kernels.values()),
        _field(record, "flops", int),
        _field(record, "host_time", bool),
    )


def _kernel_record(contender: Contender, timing: Timing) -> dict[str, Any]:
    details = _TIMES if timing.status == "timed" else ("reason",)
    return {
        "direction": contender.direction,
        "kernel": contender.label,
        "software": dict(contender.software),
        **{name: getattr(timing, name) for name in ("status", *details)},
    }


def _record(entry: Entry) -> dict[str, Any]:
    device, problem, layout, contenders = entry.subject
    return {
        "device": device,
        "problem": problem,
        "layout": layout,
        "flops": entry.flops,
        "host_time": entry.host_time,
        "kernels": list(map(_kernel_record, contenders, entry.timings)),
    }


def read(path: Path) -> list[Entry]:
    if not path.is_file():
        state = "is not a regular file" if path.exists() else "does not exist"
        raise InvalidInputError(f"the tuning file {path} {state}. `attn_dispatch.tune` makes one.")
    try:
        document = json.loads(path.read_bytes())
        version = _field(document, "version", int)
        if version == 0 or (version == VERSION and document.get("kind") != KIND):
            raise ValueError(f"its 'kind' is not {KIND!r}, or its 'version' is not {VERSION}")
        if version == VERSION:
            return list(map(_entry, _field(document, "entries", list)))
    except (ValueError, OverflowError, RecursionError) as error:
        raise InvalidInputError(
            f"{path} is damaged, or is no tuning file ({error}). It was left as it is: "
            "delete it and tune again, or name another."
        ) from None
    raise InvalidInputError(
        f"the tuning file {path} has version {version}, newer than the {VERSION} that this "
        "attn-dispatch reads. It was left as it is: upgrade, or name another."
    )


def from_environment() -> list[Entry]:
    name = os.environ.get(VARIABLE, "").strip()
    try:
        return read(Path(name).expanduser()) if name else []
    except (InvalidInputError, OSError) as error:
        raise InvalidInputError(f"{VARIABLE}: {error}") from None


def _merged(old: Iterable[Entry], new: Iterable[Entry]) -> Mapping[Subject, Entry]:
    entries = {entry.subject: entry for entry in old}
    for entry in new:
        rival = entries.get(entry.subject, entry)
        if rival.host_time != entry.host_time or not entry.is_much_lighter_than(rival.flops):
            entries[entry.subject] = entry
    return entries


def merge(path: Path, entries: Iterable[Entry]) -> list[Entry]:
    """Add `entries` to the file, which is made if it is missing. Returns all that it then holds."""
    import filelock  # It imports asyncio, which nothing else here needs.

    target = Path(os.path.realpath(path))
    if target.exists():
        read(path)  # A file that is not ours gets no lock beside it.
    elif not target.parent.is_dir():
        raise InvalidInputError(f"the folder of the tuning file {path} does not exist.")
    with filelock.FileLock(target.with_name(f".{target.name}.lock"), timeout=_LOCK_SECONDS):
        old = read(path) if target.exists() else None
        merged = sorted(_merged(old or (), entries).values())
        if merged != old:
            document = {"version": VERSION, "kind": KIND, "entries": list(map(_record, merged))}
            with replacing(target) as draft:
                draft.write_text(json.dumps(document, indent=1) + "\n", encoding="utf-8")
    return merged
