"""Finds torch_npu and the NPUs behind it. The import happens only where an NPU may be present."""

import importlib
import importlib.metadata
import os
import sys
from collections.abc import Iterator
from types import ModuleType

import torch
from packaging.version import Version

from attn_dispatch.plugin import BackendUnavailable, Device, Direction

DRIVER_NODE = "/dev/davinci_manager"
VENDOR_OPS = (
    "npu_fused_floyd_attention",
    "npu_fused_floyd_attention_backward",
    "npu_fusion_attention",
    "npu_fusion_attention_grad",
    "npu_fused_infer_attention_score",
)
# The backend does without these.
SPARSE_OPS = {
    "forward": "npu_block_sparse_attention",
    "backward": "npu_block_sparse_attention_backward",
}
_FIRST_SPARSE_CANN = 9

# By SoC number, because the name "Ascend910B" is a first-generation chip and "Ascend910B1" an A2.
_FAMILIES = {
    range(100, 200): "910",
    range(200, 220): "310P",
    range(220, 240): "A2",
    range(240, 250): "310B",
    range(250, 260): "A3",
    range(260, 261): "A5",
}


def family(soc: int) -> str:
    return next((name for numbers, name in _FAMILIES.items() if soc in numbers), f"SoC {soc}")


def _check_pairing(version: str) -> None:
    release = Version(torch.__version__).base_version
    if Version(version).base_version != release:
        raise BackendUnavailable(
            f"torch_npu {version} does not pair with torch {torch.__version__}",
            f"Install torch-npu=={release}.*, or torch=={Version(version).base_version}.",
        )


def _torch_npu() -> ModuleType:
    if module := sys.modules.get("torch_npu"):
        return module
    try:
        version = importlib.metadata.version("torch-npu")
    except importlib.metadata.PackageNotFoundError:
        release = Version(torch.__version__).base_version
        raise BackendUnavailable(
            "torch_npu is not installed",
            "On a machine with an Ascend NPU and the CANN toolkit, install attn-dispatch[ascend], "
            f"then: pip install --no-deps 'torch-npu=={release}.*'",
        ) from None
    # Its native library is built for one torch, so a mismatch is caught before loading it.
    _check_pairing(version)
    if not os.path.exists(DRIVER_NODE):
        raise BackendUnavailable(
            f"no Ascend driver ({DRIVER_NODE} is missing), so torch_npu is not imported",
            "Use a machine with an Ascend NPU, and pass its devices to any container.",
        )
    try:
        return importlib.import_module("torch_npu")
    except Exception as error:
        raise BackendUnavailable(
            f"torch_npu {version} fails to import: {type(error).__name__}: {error}",
            "Install the CANN toolkit for that version, source its set_env.sh, and use a torch "
            "build without CUDA.",
        ) from error


def probe() -> None:
    version = _torch_npu().__version__
    _check_pairing(version)
    if missing := [name for name in VENDOR_OPS if not hasattr(torch.ops.npu, name)]:
        raise BackendUnavailable(
            f"torch_npu {version} lacks {', '.join(missing)}", "Install a release of torch-npu."
        )


def check_sparse_op(direction: Direction) -> Iterator[str]:
    """Yields what this machine's software lacks for the block-sparse op."""
    module, name = sys.modules.get("torch_npu"), SPARSE_OPS[direction]
    if module is None:  # `probe` would have imported it, so the question is about another machine.
        return
    if not hasattr(torch.ops.npu, name):
        yield f"torch_npu {module.__version__} lacks {name}"
        return
    cann = module.npu.utils.get_cann_version()
    major = cann.partition(".")[0]
    if not major.isdecimal() or int(major) < _FIRST_SPARSE_CANN:
        yield f"{name} needs CANN {_FIRST_SPARSE_CANN} or later, and torch_npu reports {cann!r}"


def find_devices() -> list[Device]:
    try:
        npu = _torch_npu().npu
    except BackendUnavailable:
        return []  # `probe` gives the reason.
    try:
        return [
            Device(
                type="npu",
                index=index,
                vendor="huawei",
                name=npu.get_device_name(index),
                architecture=family(npu.get_soc_version()),
                memory=npu.get_device_properties(index).total_memory,
            )
            for index in range(npu.device_count() if npu.is_available() else 0)
        ]
    except Exception as error:
        raise RuntimeError(f"torch_npu cannot open its devices: {error}") from error
