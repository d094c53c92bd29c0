"""Turns a user's choices into jobs. A mistake raises `InvalidInputError`."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import torch

from attn_dispatch._contract.checks import suggestion
from attn_dispatch._select import registry
from attn_dispatch.bench.peers import PEERS
from attn_dispatch.bench.results import AUTO, RENAMED_PEERS
from attn_dispatch.bench.shapes import DTYPES, Shape
from attn_dispatch.bench.workloads import (
    DENSE,
    HOST,
    HOST_GRAD,
    NO_OP,
    SIXTEEN_BITS,
    TRAIN,
    WORKLOADS,
    Workload,
)
from attn_dispatch.plugin import InvalidInputError

_MOST_HEADS = 2**16
_MOST_BYTES = 2**40


@dataclass(frozen=True)
class Job:
    """One contender on one workload, or several that take turns."""

    workload: Workload
    contender: str
    device: str
    timed_backends: tuple[str, ...] = ()
    """For `AUTO`: backends that have rows of their own, and need not be timed twice."""
    companions: tuple[str, ...] = ()
    """Further contenders, which take turns with the first."""

    @property
    def contenders(self) -> tuple[str, ...]:
        return self.contender, *self.companions

    def __str__(self) -> str:
        return f"{self.workload.op} {self.workload.name}: {', '.join(self.contenders)}"


def _expect_among(kind: str, names: Collection[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            listed, hint = ", ".join(sorted(known)), suggestion(name, known)
            raise InvalidInputError(f"unknown {kind} {name!r}; expected one of {listed}.{hint}")


def _parse(name: str, text: str, like: Any) -> Any:
    """`text` as a value of the same kind as `like`."""
    if isinstance(like, bool):
        _expect_among(f"value of {name}", [text], ("true", "false"))
        return text == "true"
    if isinstance(like, tuple) and isinstance(like[0], tuple):
        return tuple(_parse(name, part, like[0]) for part in text.split("/"))
    if isinstance(like, tuple):
        if text.count("x") != len(like) - 1:
            example = "x".join(map(str, like))
            raise InvalidInputError(f"{name} is {text!r}; expected sizes such as {example}")
        return tuple(_parse(name, part, 1) for part in text.split("x"))
    try:
        return type(like)(text)
    except ValueError:
        raise InvalidInputError(f"{name} has {text!r}; expected a number such as {like}") from None


def reshaped(shape: Shape, settings: Sequence[str]) -> Shape:
    """`shape` with settings such as "heads=4" and "canvas=12x16x16" applied."""
    defaults = {field.name: field.default for field in fields(shape)}
    changes = {}
    for setting in settings:
        name, _, text = (part.strip() for part in setting.partition("="))
        _expect_among(f"{shape.spec.name} setting", [name], defaults)
        value = changes[name] = _parse(name, text, defaults[name])
        # Zero turns off the settings that are off by default, and is no size for the others.
        least = 1 if defaults[name] else 0
        numbers = value if isinstance(value, tuple) else [value]
        if any(isinstance(number, int | float) and number < least for number in numbers):
            raise InvalidInputError(f"{name} is {text}; expected at least {least}")
    shape = replace(shape, **changes)
    _expect_among("dtype", [shape.dtype], DTYPES)
    if shape.heads > _MOST_HEADS:
        raise InvalidInputError(f"heads is {shape.heads}; expected at most {_MOST_HEADS}")
    try:
        inputs = shape.inputs("meta")
    except RuntimeError as error:
        raise InvalidInputError(f"no inputs fit {shape}: {str(error).splitlines()[0]}") from None
    size = sum(value.nbytes for value in inputs.values() if isinstance(value, torch.Tensor))
    if size > _MOST_BYTES:
        raise InvalidInputError(f"the inputs of {shape} take {size >> 30} GiB; no device has that")
    shape.spec.normalize(**inputs)
    return shape


def _custom(base: Workload, settings: Sequence[str], device: str) -> Workload:
    peers = [name for (op, name), peer in PEERS.items() if op == base.op and device in peer.devices]
    shape = reshaped(base.shape, settings)
    unwanted = DENSE if getattr(shape, "allow_8bit", False) else (*DENSE, SIXTEEN_BITS)
    peers = list(base.peers) if base.in_turns else [name for name in peers if name not in unwanted]
    name = f"{base.name},{','.join(settings)}"
    return replace(base, name=name, shape=shape, peers=tuple(peers))


def choose_workloads(
    device: str,
    ops: Sequence[str] = (),
    names: Sequence[str] = (),
    modes: Sequence[str] = (),
    settings: Sequence[str] = (),
) -> list[Workload]:
    """The standard workloads that pass the filters. `settings` change the first, or those named."""
    _expect_among("device", [device], WORKLOADS)
    _expect_among("op", ops, {workload.op for workload in WORKLOADS[device]})
    chosen = [workload for workload in WORKLOADS[device] if not ops or workload.op in ops]
    _expect_among(f"{device} workload", names, {workload.name for workload in chosen})
    chosen = [workload for workload in chosen if not names or workload.name in names]
    if settings:
        if len(ops) != 1:
            raise InvalidInputError("--shape needs exactly one op, as in: bench floyd --shape n=64")
        chosen = [_custom(base, settings, device) for base in (chosen if names else chosen[:1])]
    if modes:
        _expect_among("mode", modes, {mode for workload in chosen for mode in workload.modes})
        chosen = [replace(w, modes=tuple(m for m in w.modes if m in modes)) for w in chosen]
    return [workload for workload in chosen if workload.modes]


def _default_backends(op: str, device_type: str) -> list[str]:
    """Those with kernels for this op on this device. A fallback is too slow for a GPU's sizes."""
    device = registry.device_record(torch.device(device_type))
    return [
        backend.name
        for backend in registry.backends().values()
        if (device_type == "cpu" or not backend.fallback)
        and any(
            kernel.op == op and target.matches(device) and not target.emulated
            for kernel in backend.kernels
            for target in kernel.targets
        )
    ]


def make_jobs(workloads: Sequence[Workload], device: str, only: Sequence[str] = ()) -> list[Job]:
    """A job for each of our backends and each peer, or for the contenders in `only`."""
    backends = registry.backends()
    peers = {name for _, name in (*PEERS, *RENAMED_PEERS)}
    _expect_among("backend", only, {AUTO, NO_OP, *backends, *peers})
    jobs = []
    for workload in workloads:
        asked = [RENAMED_PEERS.get((workload.op, name), name) for name in only]
        if workload.modes[0] in (HOST, HOST_GRAD):
            ours = []  # What is measured is the core, whichever kernel it picks.
        elif only:
            ours = [name for name in dict.fromkeys(asked) if name in backends]
        else:
            ours = _default_backends(workload.op, device)
        names = (*ours, *(name for name in (AUTO, *workload.peers) if name in asked or not only))
        if workload.in_turns and names:
            jobs.append(Job(workload, names[0], device, tuple(ours), names[1:]))
            continue
        for name in names:
            if name != NO_OP:
                jobs.append(Job(workload, name, device, tuple(ours)))
            elif TRAIN in workload.modes:
                jobs.append(Job(replace(workload, modes=(TRAIN,)), name, device))
    if not jobs:
        raise InvalidInputError(f"none of {', '.join(only)} runs on the chosen workloads")
    return jobs
