"""Loads one plugin and vets what it contributes. A faulty one is set aside with the reason."""

import itertools
import re
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import pluggy
import torch

from attn_dispatch._contract import hookspecs
from attn_dispatch._contract.case import Maker
from attn_dispatch._contract.checks import suggestion
from attn_dispatch._contract.device import KNOWN_DEVICES, DeviceProbe
from attn_dispatch._contract.errors import BackendUnavailable, describe, is_fault
from attn_dispatch._contract.kernel import API_VERSION, Backend, Kernel
from attn_dispatch._contract.spec import ROLES, OpSpec, TensorArg

T = TypeVar("T")

_HOOKS = sorted(name for name in vars(hookspecs) if name.startswith("attn_dispatch_"))


@dataclass(frozen=True, eq=False)
class Plugin:
    """What one plugin contributed, or why it was set aside."""

    name: str
    origin: str
    backends: Sequence[Backend] = ()
    probes: Sequence[DeviceProbe] = ()
    ops: Sequence[OpSpec[Any]] = ()
    failure: BackendUnavailable | None = None
    serial: int = field(default_factory=itertools.count().__next__)
    """Tells apart two plugins that were registered under one name."""

    def claims(self) -> list[tuple[str, str]]:
        """The names that it takes, each with its kind."""
        return [("backend", b.name) for b in self.backends] + [("op", s.name) for s in self.ops]


def load(
    name: str,
    origin: str,
    fetch: Callable[[], object],
    owners: Mapping[tuple[str, str], str],
    known_ops: Mapping[str, OpSpec[Any]],
) -> Plugin:
    """`owners` says who has each name that is already taken."""
    try:
        hooks = _hooks_of(fetch(), name)
        plugin = Plugin(
            name,
            origin,
            _contributions(hooks.attn_dispatch_backends, Backend),
            _contributions(hooks.attn_dispatch_devices, DeviceProbe),
            _contributions(hooks.attn_dispatch_ops, OpSpec),
        )
        _vet(plugin, dict(owners))
        _vet_permissions(plugin, {**known_ops, **{spec.name: spec for spec in plugin.ops}})
    except BackendUnavailable as failure:
        return Plugin(name, origin, failure=failure)
    except BaseException as error:
        if not is_fault(error):
            raise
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


def _vet(plugin: Plugin, owners: dict[tuple[str, str], str]) -> None:
    for backend in plugin.backends:
        _vet_backend(backend)
    for probe in plugin.probes:
        if not isinstance(probe.type, str) or not callable(probe.find):
            raise BackendUnavailable(f"{probe} needs a torch device type and a function")
        hash(probe)  # Its result is cached by it.
    for kind, name in plugin.claims():
        if (kind, name) in owners:
            reason = f"the {kind} name {name!r} is already taken by {owners[kind, name]}"
            raise BackendUnavailable(reason, "Rename or uninstall one of the two.")
        owners[kind, name] = "this plugin"
    for spec in plugin.ops:
        _vet_op(spec)


def _vet_backend(backend: Backend) -> None:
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
    kernels = backend.kernels
    if isinstance(kernels, Iterator) or not all(isinstance(kernel, Kernel) for kernel in kernels):
        raise BackendUnavailable(f"the kernels of {backend.name!r} are no list of Kernel records")
    # Every call and every listing does this with every target, so it must not fail there.
    for target in (target for kernel in kernels for target in kernel.targets):
        str(target)
        for device in KNOWN_DEVICES.values():
            target.matches(device)


def _vet_permissions(plugin: Plugin, ops: Mapping[str, OpSpec[Any]]) -> None:
    for kernel in (kernel for backend in plugin.backends for kernel in backend.kernels):
        spec = ops.get(kernel.op)
        if spec and kernel.permission is not None and kernel.permission not in spec.permissions:
            raise BackendUnavailable(
                f"a kernel of {spec.name} needs the unknown permission {kernel.permission!r}; "
                f"the op has {', '.join(spec.permissions) or 'none'}"
            )


def _vet_op(spec: OpSpec[Any]) -> None:
    tensors = spec.tensors
    if not isinstance(spec.name, str):
        raise BackendUnavailable(f"an op is named {spec.name!r}; expected a string")
    if not tensors or not all(isinstance(t, TensorArg) and t.role in ROLES for t in tensors):
        expected = f"TensorArg records, with roles among {', '.join(ROLES)}"
        raise BackendUnavailable(f"`tensors` of the op {spec.name!r} are not {expected}")
    for trait in spec.traits.keys() & spec.parameters.keys():
        raise BackendUnavailable(f"{trait!r} is both a trait and an option of the op {spec.name!r}")
    if (args_type := _args_type(spec)) and (misfit := spec.misfit(args_type)):
        raise BackendUnavailable(misfit, "Kernels would get one tensor for another.")
    options = spec.parameters.keys() - spec.names(*ROLES)
    if not options.intersection(getattr(args_type, "_fields", options)) >= set(spec.permissions):
        raise BackendUnavailable(
            f"`permissions` of the op {spec.name!r} are {spec.permissions!r}; expected a tuple of "
            "options that its Args hold"
        )


def _args_type(spec: OpSpec[Any]) -> type | None:
    """What `normalize` returns, if that can be learnt before a call, which checks it too."""

    def annotated() -> type:
        returned: Any = typing.get_type_hints(spec.normalize)["return"]
        return type(returned._make(returned._fields))

    def on_stand_ins() -> type:
        required = filter(spec.requires, spec.names(*ROLES))
        return type(spec.normalize(**{n: torch.empty(1, 1, 1, 8, device="meta") for n in required}))

    def on_a_case() -> type:
        case = next(case for case in spec.cases() if not case.large)
        call = case.build(Maker(case.dtypes[0], "cpu"))
        return type(spec.normalize(**{n: call[n] for n in spec.parameters.keys() & call.keys()}))

    for attempt in (annotated, on_stand_ins, on_a_case):
        try:
            return attempt()
        except Exception:
            continue
    return None
