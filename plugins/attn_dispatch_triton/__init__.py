"""The `triton` backend: portable GPU kernels. Triton is imported when the first one runs."""

from __future__ import annotations

import importlib.util

from attn_dispatch.plugin import Backend, BackendUnavailable, hookimpl
from attn_dispatch_triton import floyd, split_k, tiled
from attn_dispatch_triton.limits import TRITON_VERSIONS

_FIX = (
    f"install a GPU build of torch, which brings Triton, or: pip install 'triton{TRITON_VERSIONS}'"
)
KERNELS = (*floyd.KERNELS, *split_k.KERNELS, *tiled.KERNELS)


def probe() -> None:
    if importlib.util.find_spec("triton") is None:
        raise BackendUnavailable("Triton is not installed", _FIX)


@hookimpl
def attn_dispatch_backends() -> list[Backend]:
    return [Backend(name="triton", api_version=1, kernels=KERNELS, probe=probe)]
