"""The `triton` backend: portable GPU kernels. Triton is imported when the first one runs."""

from __future__ import annotations

from attn_dispatch.plugin import Backend, hookimpl
from attn_dispatch_triton import floyd, split_k, tiled
from attn_dispatch_triton.software import probe

KERNELS = (*floyd.KERNELS, *split_k.KERNELS, *tiled.KERNELS)


@hookimpl
def attn_dispatch_backends() -> list[Backend]:
    return [Backend(name="triton", api_version=1, kernels=KERNELS, probe=probe)]
