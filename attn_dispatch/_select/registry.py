"""Finds plugins and keeps what they contribute."""

import functools
import importlib.metadata
import re
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import pluggy
import torch

from attn_dispatch._contract import hookspecs
from attn_dispatch._contract.checks import suggestion
from attn_dispatch._contract.device import BUILT_IN_PROBES, Device, DeviceProbe
from attn_dispatch._contract.errors import BackendUnavailable, InvalidInputError, describe
from attn_dispatch._contract.kernel import API_VERSION, Backend, Kernel
from attn_dispatch._contract.spec import OpSpec
from attn_dispatch.ops import block_sparse, floyd, sliding_chunk_2d, sliding_tile, split_k

DISTRIBUTION = "attn-dispatch"
_BUILT_IN_OPS: dict[str, OpSpec[Any]] = {
    module.SPEC.name: module.SPEC
    for module in (floyd, block_sparse, sliding_tile, sliding_chunk_2d, split_k)
}
_HOOKS = sorted(name for name in vars(hookspecs) if name.startswith("attn_dispatch_"))

T = TypeVar("T")

lock = threading.RLock()
plans: dict[Any, Any] = {}
"""The cache of choices. It lives here because every change of plugins or devices empties it."""
pretended: dict[torch.device, Device] = {}


@dataclass(frozen=True)
class Plugin:
    """What one plugin contributed, or why it was set aside."""

    name: str
    origin: str
    backends: Sequence[Backend] = ()
    probes: Sequence[DeviceProbe] = ()
    ops: Sequence[OpSpec[Any]] = ()
    failure: BackendUnavailable | None = None


_plugins: list[Plugin] = []
_discovered = False


def plugins() -> list[Plugin]:
    global _discovered
    with lock:
        if not _discovered:
            _discovered = True
            # Ours go first, so that a stranger who reuses a name is the one set aside.
            found = importlib.metadata.entry_points(group=hookspecs.PROJECT)
            for entry in sorted(found, key=lambda e: (_origin(e)[0] != DISTRIBUTION, e.name)):
                _plugins.append(_load(entry.name.lower(), " ".join(_origin(entry)), entry.load))
        return list(_plugins)


def _origin(entry: importlib.metadata.EntryPoint) -> tuple[str, str]:
    return (entry.dist.name.replace("_", "-"), entry.dist.version) if entry.dist else ("", "")


def register(plugin: object, name: str) -> None:
    """Add a module or object with hook implementations, as an entry point would.

    A faulty plugin is set aside, and `attn_dispatch.backends()` gives the reason.
    """
    with lock:
        if any(known.name == name.lower() for known in plugins()):
            raise InvalidInputError(f"a plugin named {name!r} is already registered")
        _plugins.append(_load(name.lower(), "registered at run time", lambda: plugin))
        plans.clear()


def unregister(name: str) -> None:
    """Remove a plugin and all that it contributed."""
    with lock:
        kept = [plugin for plugin in plugins() if plugin.name != name.lower()]
        if len(kept) == len(_plugins):
            raise InvalidInputError(f"no plugin is named {name!r}")
        _plugins[:] = kept
        plans.clear()


def _load(name: str, origin: str, load: Callable[[], object]) -> Plugin:
    try:
        hooks = _hooks_of(load(), name)
        plugin = Plugin(
            name,
            origin,
            _contributions(hooks.attn_dispatch_backends, Backend),
            _contributions(hooks.attn_dispatch_devices, DeviceProbe),
            _contributions(hooks.attn_dispatch_ops, OpSpec),
        )
        _validate(plugin)
    except BackendUnavailable as failure:
        return Plugin(name, origin, failure=failure)
    except Exception as error:
        reason = f"the plugin failed to load: {describe(error)}"
        return Plugin(name, origin, failure=BackendUnavailable(reason, "Repair or uninstall it."))
    return plugin


def _hooks_of(plugin: object, name: str) -> pluggy.HookRelay:
    # A manager for each plugin, so that one's fault cannot reach another.
    manager = pluggy.PluginManager(hookspecs.PROJECT)
    manager.add_hookspecs(hookspecs)
    manager.register(plugin, name)
    marked = {caller.name for caller in manager.get_hookcallers(plugin) or ()}
    fix = f"The hooks are {', '.join(_HOOKS)}, each marked with @hookimpl."
    for hook in sorted(marked.difference(_HOOKS)):
        raise BackendUnavailable(f"unknown hook {hook!r}.{suggestion(hook, _HOOKS)}", fix)
    for hook in _HOOKS:
        if hasattr(plugin, hook) and hook not in marked:
            raise BackendUnavailable(f"{hook} is not marked with @hookimpl", fix)
    if not marked:
        raise BackendUnavailable("the plugin implements no hook", fix)
    return manager.hook


def _contributions(hook: pluggy.HookCaller, kind: type[T]) -> list[T]:
    if not hook.get_hookimpls():
        return []
    items = next(iter(hook()), None)
    if not isinstance(items, list | tuple) or not all(isinstance(item, kind) for item in items):
        came = type(items).__name__
        raise BackendUnavailable(f"{hook.name} returned {came}; expected a list of {kind.__name__}")
    return list(items)


def _validate(plugin: Plugin) -> None:
    for backend in plugin.backends:
        if backend.api_version != API_VERSION:
            raise BackendUnavailable(
                f"made for plugin API version {backend.api_version}; this is version {API_VERSION}",
                "Install versions of the plugin and of attn-dispatch that match.",
            )
        if not re.fullmatch(r"[a-z0-9_-]+", backend.name):
            raise BackendUnavailable(
                f"the backend name {backend.name!r} cannot be selected",
                "Use lower-case letters, digits, '_' and '-'.",
            )
        if not all(isinstance(kernel, Kernel) for kernel in backend.kernels):
            raise BackendUnavailable(f"the kernels of {backend.name!r} are not all Kernel records")
    owners = {("op", name): DISTRIBUTION for name in _BUILT_IN_OPS}
    for other in (*_plugins, plugin):
        names = [("backend", b.name) for b in other.backends] + [("op", s.name) for s in other.ops]
        for kind, name in names:
            if (kind, name) in owners:
                reason = f"the {kind} name {name!r} is already taken by {owners[kind, name]}"
                raise BackendUnavailable(reason, "Rename or uninstall one of the two.")
            owners[kind, name] = f"the plugin {other.name!r} ({other.origin})"


def backends() -> dict[str, Backend]:
    return {backend.name: backend for plugin in plugins() for backend in plugin.backends}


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


@functools.cache
def missing_software(backend: Backend) -> BackendUnavailable | None:
    try:
        if backend.probe is not None:
            backend.probe()
    except BackendUnavailable as failure:
        return failure
    except Exception as error:
        return BackendUnavailable(f"its probe failed: {describe(error)}", "Repair or uninstall it.")
    return None


@functools.cache
def probe_devices(probe: DeviceProbe) -> tuple[tuple[Device, ...], str]:
    """The probe's devices, or none and the reason why it failed."""
    try:
        return tuple(probe.find()), ""
    except Exception as error:
        return (), f"the {probe.type} device probe failed: {describe(error)}"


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
