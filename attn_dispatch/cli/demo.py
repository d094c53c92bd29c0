"""`attn-dispatch demo`."""

import statistics
import time
from typing import Any

import torch
import typer

import attn_dispatch
from attn_dispatch.cli._output import print_table
from attn_dispatch.testing import Maker, dense
from attn_dispatch.testing.cases import floyd, sliding_chunk_2d, sliding_tile, split_k

_REPEATS = 5


def _calls(make: Maker) -> dict[str, dict[str, Any]]:
    return {
        "floyd": floyd.operands(make, 1, 4, 48, 48, 48),
        "block_sparse": make.qkv(1, 2, 2048, 64) | {"block_mask": make.chance(2, 32, 32, p=0.2)},
        "sliding_tile": sliding_tile.video(make, (8, 16, 16), (4, 4, 4), (1, 3, 3), "raster"),
        "sliding_chunk_2d": sliding_chunk_2d.image(make, (42, 42), 7, heads=2, num_global=1),
        "split_k": split_k.cache(make, 8192, [8192, 3000], heads=16, head_size=128),
    }


def _milliseconds(op: str, call: dict[str, Any]) -> float:
    start = time.perf_counter()
    attn_dispatch.call(op, **call)[(0,) * call["q"].ndim].item()  # Reading waits for the device.
    return (time.perf_counter() - start) * 1e3


def _exact(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    return value.cpu().double() if value.is_floating_point() else value.cpu()


def demo() -> None:
    """Run all five ops on the best device, and print the backend, error and time of each."""
    device = attn_dispatch.devices()[0]
    dtype = torch.float32 if device.type == "cpu" else torch.float16
    rows, accurate = [], True
    for op, call in _calls(Maker(dtype, device.type)).items():
        exact, _ = dense(op, **{name: _exact(value) for name, value in call.items()})
        error = float((_exact(attn_dispatch.call(op, **call)) - exact).norm() / exact.norm())
        accurate &= error < 30 * torch.finfo(dtype).eps
        median = statistics.median(_milliseconds(op, call) for _ in range(_REPEATS))
        shape, backend = list(call["q"].shape), attn_dispatch.explain(op, **call).backend
        rows.append((op, str(shape), str(backend), f"{error:.1e}", f"{median:.2f}"))
    header = ("op", "q", "backend", "relative error against fp64", "ms")
    print_table(f"{dtype} on {device}", header, rows)
    if not accurate:
        typer.echo("error: a result is inaccurate; `attn-dispatch check` will say more", err=True)
        raise typer.Exit(1)
