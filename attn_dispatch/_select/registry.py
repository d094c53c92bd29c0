"""Finds plugins and keeps what they contribute."""

import contextlib
import functools
import importlib.metadata
import threading
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import torch

from attn_dispatch._contract import hookspecs
from attn_dispatch._contract.checks import suggestion
from attn_dispatch._contract.device import BUILT_IN_PROBES, Device, DeviceProbe
from attn_dispatch._contract.errors import BackendUnavailable, InvalidInputError, describe, is_fault
from attn_dispatch._contract.kernel import Backend, KernelId
from attn_dispatch._contract.spec import OpSpec
from attn_dispatch._select import table_file
from attn_dispatch._select.loading import Plugin, load
from attn_dispatch._select.table import Table
from attn_dispatch.ops import block_sparse, floyd, sliding_chunk_2d, sliding_tile, split_k

DISTRIBUTION = "attn-dispatch"
_BUILT_IN_OPS: dict[str, OpSpec[Any]] = {
    module.SPEC.name: module.SPEC
    for module in (floyd, block_sparse, sliding_tile, sliding_chunk_2d, split_k)
}

lock = threading.RLock()
on_change: list[Callable[[], None]] = []
"""Called whenever plugins, devices or measured times change, so that choices can be forgotten."""
pretended: dict[torch.device, Device] = {}
load_failures: dict[Backend, BackendUnavailable | None] = {}
"""Of the backends that were about to be chosen."""


class Catalog(NamedTuple):
    """The kernels to choose from at one moment. A backward chooses from its forward's."""

    plugins: tuple[Plugin, ...] = ()
    withheld: frozenset[KernelId] = frozenset()
    table: Table = Table(table_file.from_environment)
    measuring: bool = False
    """Whether a `tune` block is open."""

    def backends(self) -> dict[str, Backend]:
        return {backend.name: backend for plugin in self.plugins for backend in plugin.backends}


_catalog: Catalog | None = None
_discovered = False


def catalog() -> Catalog:
    if not _discovered:
        _discover()
    assert _catalog is not None
    return _catalog


def _discover() -> None:
    global _catalog, _discovered
    with lock:
        if _catalog is not None:  # Done by another thread, or asked by a plugin as it loads.
            return
        try:
            _catalog = Catalog()
            # Ours go first, so that a stranger who reuses a name is the one set aside.
            found = importlib.metadata.entry_points(group=hookspecs.PROJECT)
            for entry in sorted(found, key=lambda e: (_origin(e)[0] != DISTRIBUTION, e.name)):
                _add(entry.name, " ".join(_origin(entry)), entry.load)
            _discovered = True
        finally:
            if not _discovered:  # Interrupted: the next call starts again.
                _catalog = None


def _origin(entry: importlib.metadata.EntryPoint) -> tuple[str, str]:
    facts: Any = entry.dist.metadata if entry.dist else {}
    return facts.get("Name", "").replace("_", "-"), facts.get("Version", "")


def changed() -> None:
    for listener in on_change:
        listener()


def update(**changes: Any) -> None:
    global _catalog
    _catalog = catalog()._replace(**changes)
    changed()


def _add(name: str, origin: str, fetch: Callable[[], object]) -> None:
    owners = {("op", op): DISTRIBUTION for op in _BUILT_IN_OPS}
    for other in plugins():
        owners |= dict.fromkeys(other.claims(), f"the plugin {other.name!r} ({other.origin})")
    plugin = load(name.lower(), origin, fetch, owners, ops())
    update(plugins=(*plugins(), plugin))


def plugins() -> tuple[Plugin, ...]:
    return catalog().plugins


def register(plugin: object, name: str) -> None:
    """Add a module or object with hook implementations, as an entry point would.

    A faulty plugin is set aside, and `attn_dispatch.backends()` gives the reason.
    """
    with lock:
        if any(known.name == name.lower() for known in plugins()):
            raise InvalidInputError(f"a plugin named {name!r} is already registered")
        _add(name, "registered at run time", lambda: plugin)


def unregister(name: str) -> None:
    """Remove a plugin and all that it contributed."""
    with lock:
        kept = tuple(plugin for plugin in plugins() if plugin.name != name.lower())
        if len(kept) == len(plugins()):
            raise InvalidInputError(f"no plugin is named {name!r}")
        update(plugins=kept)


@contextlib.contextmanager
def withholding(kernels: Collection[KernelId]) -> Iterator[None]:
    """Within the block, in every thread, these kernels decline."""
    with lock:
        added = frozenset(kernels) - catalog().withheld
        update(withheld=catalog().withheld | added)
    try:
        yield
    finally:
        with lock:
            update(withheld=catalog().withheld - added)


def backends() -> dict[str, Backend]:
    return catalog().backends()


def ops() -> dict[str, OpSpec[Any]]:
    return _BUILT_IN_OPS | {spec.name: spec for plugin in plugins() for spec in plugin.ops}


def op_spec(name: object) -> OpSpec[Any]:
    if isinstance(name, str) and name in _BUILT_IN_OPS:
        return _BUILT_IN_OPS[name]
    known = ops()
    if not isinstance(name, str) or name not in known:
        came = repr(name) if isinstance(name, str) else f"of type {type(name).__name__}"
        listed = ", ".join(known)
        raise InvalidInputError(f"unknown op {came}; expected {listed}.{suggestion(name, known)}")
    return known[name]


def _failure_of(probe: Callable[[], object] | None) -> BackendUnavailable | None:
    try:
        if probe is not None:
            probe()
    except BackendUnavailable as failure:
        return failure
    except BaseException as error:
        if not is_fault(error):
            raise
        return BackendUnavailable(f"its probe failed: {describe(error)}", "Repair or uninstall it.")
    return None


@functools.cache
def missing_software(backend: Backend) -> BackendUnavailable | None:
    return _failure_of(backend.probe)


def loads(backend: Backend) -> bool:
    if backend not in load_failures:
        load_failures[backend] = _failure_of(backend.load)
    return load_failures[backend] is None


@functools.cache
def probe_devices(probe: DeviceProbe) -> tuple[tuple[Device, ...], str]:
    """The probe's devices, or none and the reason why it failed."""
    try:
        devices = tuple(probe.find())
        if not all(isinstance(device, Device) for device in devices):
            raise TypeError(f"it returned {devices}; expected Device records")
        hash(devices)  # Also finds fields that are lists.
    except BaseException as error:
        if not is_fault(error):
            raise
        return (), f"the {probe.type} device probe failed: {describe(error)}"
    return devices, ""


def devices_of(device_type: str | None = None) -> list[Device]:
    probes = [*(probe for plugin in plugins() for probe in plugin.probes), *BUILT_IN_PROBES]
    found: dict[tuple[str, int], Device] = {}
    for probe in probes:
        if device_type in (None, probe.type):
            for device in probe_devices(probe)[0]:
                found.setdefault((device.type, device.index), device)
    return list(found.values())


def device_record(device: torch.device) -> Device:
    if device in pretended:
        return pretended[device]
    index = device.index or 0
    known = (record for record in devices_of(device.type) if record.index == index)
    return next(known, Device(type=device.type, index=index))
