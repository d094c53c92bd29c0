"""The `sm90` backend: CUDA kernels for Hopper, behind a C interface."""

import functools
from typing import Any

from attn_dispatch.plugin import Backend, Kernel, Target, hookimpl
from attn_dispatch_sm90 import calls, eight_bit, floyd, library, limits
from attn_dispatch_sm90.ranks import (
    block_sparse_backward_rank,
    floyd_forward_rank,
    sliding_tile_backward_rank,
    sliding_tile_forward_rank,
    usual_rank,
)

_kernel = functools.partial(
    Kernel,
    targets=(Target(type="cuda", vendor="nvidia", architectures=("sm_90",)),),
    dtypes=tuple(calls.DTYPES),
    head_sizes=(64, 128),
    capturable=True,
    rank=usual_rank,
)
_sliding_tile = functools.partial(
    _kernel,
    op="sliding_tile",
    options={"text_len", "text_first", "return_lse"},
    check=limits.check_sliding_tile,
)
_block_sparse = functools.partial(
    _kernel,
    op="block_sparse",
    options={"kv_block_sizes", "block_size", "return_lse"},
    check=limits.check_block_sparse,
)
_floyd = functools.partial(
    _kernel,
    op="floyd",
    head_sizes=range(8, 257, 8),
    options={"mask", "bias", "softcap", "dropout_p", "lengths", "return_lse", "return_stats"},
    check=limits.check_floyd,
    deterministic=True,
)
_IN_8_BITS: dict[str, Any] = {
    "name": "8-bit",
    "direction": "forward",
    "run": calls.forward_8bit,
    "head_sizes": (128,),
    "rank": eight_bit.rank,
    "deterministic": True,
    "permission": "allow_8bit",
    "error_rule": eight_bit.ERROR_RULE,
}

KERNELS = (
    _floyd(direction="forward", run=floyd.forward, rank=floyd_forward_rank),
    _floyd(direction="backward", run=floyd.backward),
    _sliding_tile(
        direction="forward", run=calls.forward, rank=sliding_tile_forward_rank, deterministic=True
    ),
    _block_sparse(direction="forward", run=calls.forward, deterministic=True),
    _sliding_tile(**_IN_8_BITS, check=eight_bit.check_sliding_tile),
    _block_sparse(**_IN_8_BITS),
    # Blocks add into the gradient of q in whatever order they run.
    _sliding_tile(direction="backward", run=calls.backward, rank=sliding_tile_backward_rank),
    _block_sparse(direction="backward", run=calls.backward, rank=block_sparse_backward_rank),
)


@hookimpl
def attn_dispatch_backends() -> list[Backend]:
    return [Backend(name="sm90", api_version=1, kernels=KERNELS, probe=library.probe)]
