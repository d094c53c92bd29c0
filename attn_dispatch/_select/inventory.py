"""What this machine has: its devices and backends."""

from dataclasses import dataclass

from attn_dispatch._contract.device import Device
from attn_dispatch._contract.errors import BackendUnavailable
from attn_dispatch._contract.kernel import Backend
from attn_dispatch._select import registry
from attn_dispatch._select.loading import Plugin


@dataclass(frozen=True)
class BackendStatus:
    """Whether a backend can run on some device here, and if not, why and what would help."""

    name: str
    available: bool
    reason: str = ""
    fix: str = ""
    origin: str = ""
    """The distribution that it came from."""


def devices() -> list[Device]:
    """The devices of this machine, accelerators first."""
    found = registry.devices_of()
    return [*(d for d in registry.pretended.values() if d not in found), *found]


def _missing_hardware(backend: Backend, plugin: Plugin) -> BackendUnavailable | None:
    targets = [target for kernel in backend.kernels for target in kernel.targets]
    if any(target.matches(device) for device in devices() for target in targets):
        return None
    for probe in plugin.probes:
        if failure := registry.probe_devices(probe)[1]:
            return BackendUnavailable(failure, "Check the device's driver.")
    wanted = " or ".join(dict.fromkeys(str(t) for t in targets if not t.emulated))
    return BackendUnavailable(
        f"no suitable device: it needs {wanted}" if targets else "it registers no kernel",
        "Use a machine with such a device, and a torch build that supports it." if targets else "",
    )


def backends() -> list[BackendStatus]:
    """Every backend with whether it can run here, and every plugin that failed to load."""
    statuses = []
    for plugin in registry.plugins():
        failures: dict[str, BackendUnavailable | None] = {
            backend.name: registry.missing_software(backend)
            or registry.load_failures.get(backend)
            or _missing_hardware(backend, plugin)
            for backend in plugin.backends
        }
        if plugin.failure is not None:
            failures[plugin.name] = plugin.failure
        for name, failure in failures.items():
            reason, fix = (failure.reason, failure.fix) if failure else ("", "")
            statuses.append(BackendStatus(name, failure is None, reason, fix, plugin.origin))
    return statuses
