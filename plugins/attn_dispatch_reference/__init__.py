"""The `reference` backend: every op and option in plain PyTorch, with bounded workspace."""

import torch

from attn_dispatch.plugin import Backend, Direction, Kernel, Target, hookimpl, lazy
from attn_dispatch_reference import precision

# op: (module, options)
_OPS = {
    "floyd": (
        "floyd",
        {"mask", "bias", "lengths", "softcap", "dropout_p", "return_stats", "grad:bias"},
    ),
    "block_sparse": ("tiled", {"kv_block_sizes", "block_size"}),
    "sliding_tile": ("tiled", {"text_len", "text_first"}),
    "sliding_chunk_2d": (
        "tiled",
        {"mode", "num_global", "neighbor"}
        | {"rel_bias", "global_bias", "grad:rel_bias", "grad:global_bias"},
    ),
    "split_k": (
        "split_k",
        {"kv_lens", "kv_starts", "page_table", "causal", "num_splits", "window", "softcap"}
        | {"bias", "sinks", "grad:bias", "grad:sinks"}
        | {"fp8_cache", "k_scale", "v_scale", "value_head_size"},
    ),
}
_DIRECTIONS: tuple[Direction, ...] = ("forward", "backward")


@hookimpl
def attn_dispatch_backends() -> list[Backend]:
    kernels = [
        Kernel(
            op=op,
            direction=direction,
            run=lazy(f"{__name__}.{module}:{direction}"),
            rank=0,
            targets=[Target()],
            dtypes=(torch.float16, torch.bfloat16, torch.float32, torch.float64),
            options=options | {"return_lse"},
            deterministic=True,
            capturable=module != "tiled",  # Its steps are planned on the host.
            check=precision.objections,
        )
        for op, (module, options) in _OPS.items()
        for direction in _DIRECTIONS
    ]
    return [Backend(name="reference", api_version=1, kernels=kernels, fallback=True)]
