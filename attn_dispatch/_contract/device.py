"""Device records, and the probes for the device types that torch itself ships."""

import platform
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch


@dataclass(frozen=True, kw_only=True)
class Device:
    """One device, as kernels are matched against it. Unknown figures are 0."""

    type: str
    """The torch device type: "cpu", "cuda" (AMD too), "npu"..."""
    index: int = 0
    vendor: str = ""
    """Such as "nvidia", "amd" or "huawei"."""
    name: str = ""
    architecture: str = ""
    """Such as "sm_90", "gfx942" or an NPU family."""
    memory: int = 0
    """In bytes."""
    shared_memory: int = 0
    """The most bytes that one thread block may use."""
    multiprocessors: int = 0
    """The number of SMs."""

    def __str__(self) -> str:
        details = ", ".join(filter(None, (self.name, self.architecture)))
        place = self.type if self.type == "cpu" else f"{self.type}:{self.index}"
        return f"{place} ({details})" if details else place


@dataclass(frozen=True)
class DeviceProbe:
    """Lists the devices of one torch device type. It runs once, when first needed."""

    type: str
    find: Callable[[], Sequence[Device]]


def _find_cpu() -> list[Device]:
    return [Device(type="cpu", name="CPU", architecture=platform.machine())]


def _cuda_device(index: int) -> Device:
    card = torch.cuda.get_device_properties(index)
    # ROCm reports a compute capability too (gfx90a is "9.0"), so the vendor decides the name.
    amd = torch.version.hip is not None
    return Device(
        type="cuda",
        index=index,
        vendor="amd" if amd else "nvidia",
        name=card.name,
        architecture=card.gcnArchName.split(":")[0] if amd else f"sm_{card.major}{card.minor}",
        memory=card.total_memory,
        shared_memory=getattr(card, "shared_memory_per_block_optin", 0)
        or getattr(card, "shared_memory_per_block", 64 * 1024),
        multiprocessors=card.multi_processor_count,
    )


def _find_cuda() -> list[Device]:
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return [_cuda_device(index) for index in range(count)]


def _find_mps() -> list[Device]:
    present = torch.backends.mps.is_available()
    return [Device(type="mps", vendor="apple", name="Apple GPU")] if present else []


BUILT_IN_PROBES = (
    DeviceProbe("cuda", _find_cuda),
    DeviceProbe("mps", _find_mps),
    DeviceProbe("cpu", _find_cpu),
)


def _gpu(vendor: str, name: str, architecture: str, gib: int, shared: int, count: int) -> Device:
    return Device(
        type="cuda",
        vendor=vendor,
        name=name,
        architecture=architecture,
        memory=gib << 30,
        shared_memory=shared << 10,
        multiprocessors=count,
    )


KNOWN_DEVICES = {
    "a100": _gpu("nvidia", "NVIDIA A100", "sm_80", 80, 163, 108),
    "h100": _gpu("nvidia", "NVIDIA H100", "sm_90", 80, 227, 132),
    "h200": _gpu("nvidia", "NVIDIA H200", "sm_90", 141, 227, 132),
    "b200": _gpu("nvidia", "NVIDIA B200", "sm_100", 180, 227, 148),
    "rtx5090": _gpu("nvidia", "NVIDIA GeForce RTX 5090", "sm_120", 32, 99, 170),
    "mi300x": _gpu("amd", "AMD Instinct MI300X", "gfx942", 192, 64, 304),
    "910b": Device(
        type="npu", vendor="huawei", name="Ascend910B3", architecture="A2", memory=64 << 30
    ),
    "cpu": _find_cpu()[0],
}
"""Devices that `explain` can be asked about without owning one."""
