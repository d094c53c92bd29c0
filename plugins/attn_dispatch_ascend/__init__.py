"""The `ascend` backend: Huawei's NPUs through torch_npu.

Checked against the vendor's interface, not run on hardware.
"""

import functools
from collections.abc import Callable, Iterator

import torch

from attn_dispatch.plugin import Backend, DeviceProbe, Direction, Kernel, Target, hookimpl
from attn_dispatch_ascend import block_sparse, floyd, limits, runtime, sliding, split_k, tiled

_HALVES = (torch.float16, torch.bfloat16)
_TILED_OPTIONS = {
    "block_sparse": {"kv_block_sizes", "block_size"},
    "sliding_tile": {"text_len", "text_first"},
    "sliding_chunk_2d": {"mode", "num_global", "neighbor"},
}

_kernel = functools.partial(
    Kernel, rank=100, targets=[Target(type="npu", vendor="huawei", architectures=("A2", "A3"))]
)
_floyd = functools.partial(
    _kernel, op="floyd", dtypes=_HALVES, head_sizes=range(1, 129), check=limits.check_floyd
)
_tiled = functools.partial(_kernel, dtypes=(*_HALVES, torch.float32), check=limits.check_tiled)


def _sparse(op: str, direction: Direction, run: Callable[..., None]) -> Kernel:
    forward = direction == "forward"
    return _kernel(
        op=op,
        direction=direction,
        name="sparse",
        run=run,
        rank=110,
        dtypes=_HALVES,
        head_sizes=range(1, 129),
        options=_TILED_OPTIONS[op] | ({"return_lse"} if forward else set()),
        deterministic=forward,
        check=functools.partial(limits.check_sparse, direction=direction),
    )


# No vendor backward takes a gradient of the LSE, so no backward here declares "return_lse".
def _kernels() -> Iterator[Kernel]:
    yield _floyd(
        direction="forward",
        run=floyd.forward,
        options={"mask", "lengths", "return_lse", "return_stats"},
        deterministic=True,
    )
    yield _floyd(direction="backward", run=floyd.backward, options={"mask", "lengths"})
    for op, options in _TILED_OPTIONS.items():
        yield _tiled(
            op=op,
            direction="forward",
            run=tiled.forward,
            head_sizes=range(1, 769),
            options=options | {"return_lse"},
            deterministic=True,
        )
        yield _tiled(
            op=op,
            direction="backward",
            run=tiled.backward,
            head_sizes=range(1, 513),
            options=options,
        )
        module = block_sparse if op == "block_sparse" else sliding
        yield _sparse(op, "forward", module.forward)
        yield _sparse(op, "backward", module.backward)
    yield _kernel(
        op="split_k",
        direction="forward",
        run=split_k.forward,
        dtypes=_HALVES,
        head_sizes=range(1, 513),
        # The vendor chooses its own splits, and every `num_splits` has the same result.
        options={"kv_lens", "kv_starts", "page_table", "causal", "num_splits", "return_lse"}
        | {"window", "sinks"},
        deterministic=True,
        check=limits.check_split_k,
    )


@hookimpl
def attn_dispatch_backends() -> list[Backend]:
    return [Backend(name="ascend", api_version=1, kernels=list(_kernels()), probe=runtime.probe)]


@hookimpl
def attn_dispatch_devices() -> list[DeviceProbe]:
    return [DeviceProbe("npu", runtime.find_devices)]
