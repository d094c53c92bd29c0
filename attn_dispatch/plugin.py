"""The plugin API: everything that a backend, a device type or a new op needs."""

from attn_dispatch import dropout, schedules
from attn_dispatch._contract.approximation import ErrorBounds, Quantization
from attn_dispatch._contract.device import Device, DeviceProbe
from attn_dispatch._contract.errors import BackendUnavailable, InvalidInputError
from attn_dispatch._contract.files import replacing
from attn_dispatch._contract.hookspecs import hookimpl
from attn_dispatch._contract.kernel import (
    Backend,
    Direction,
    Kernel,
    Problem,
    Rank,
    Result,
    Target,
    Upstream,
    lazy,
)
from attn_dispatch._contract.spec import OpSpec, TensorArg
from attn_dispatch._contract.tensors import (
    accumulation_dtype,
    device_constant,
    tf32_allowed,
    unexpanded,
)
from attn_dispatch._select.registry import register, unregister
from attn_dispatch.ops.block_sparse import BlockSparseArgs
from attn_dispatch.ops.floyd import FloydArgs
from attn_dispatch.ops.sliding_chunk_2d import SlidingChunk2dArgs
from attn_dispatch.ops.sliding_tile import SlidingTileArgs
from attn_dispatch.ops.split_k import SplitKArgs

__all__ = [
    "Backend",
    "BackendUnavailable",
    "BlockSparseArgs",
    "Device",
    "DeviceProbe",
    "Direction",
    "ErrorBounds",
    "FloydArgs",
    "InvalidInputError",
    "Kernel",
    "OpSpec",
    "Problem",
    "Quantization",
    "Rank",
    "Result",
    "SlidingChunk2dArgs",
    "SlidingTileArgs",
    "SplitKArgs",
    "Target",
    "TensorArg",
    "Upstream",
    "accumulation_dtype",
    "device_constant",
    "dropout",
    "hookimpl",
    "lazy",
    "register",
    "replacing",
    "schedules",
    "tf32_allowed",
    "unexpanded",
    "unregister",
]
