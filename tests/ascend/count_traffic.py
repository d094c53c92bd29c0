"""Counts the vendor calls and the copies of both sliding_tile kernels, on meta tensors.

python tests/ascend/count_traffic.py wan-a wan-720p
"""

import argparse
import contextlib
import math
from unittest import mock

import npu_wheel
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from attn_dispatch.bench.workloads import WORKLOADS
from attn_dispatch.ops.sliding_tile import normalize
from attn_dispatch.plugin import Result, Upstream, schedules
from attn_dispatch_ascend import sliding, tiled
from attn_dispatch_ascend.runtime import SPARSE_OPS, VENDOR_OPS

_SCATTERS = {"index_put_": 2, "index_add_": 3, "index_copy_": 3}
"""The place of the values that each writes."""


class Traffic(TorchDispatchMode):
    """Counts the vendor's calls, and the bytes that all other ops write on the device."""

    calls = written = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result, name = func(*args, **(kwargs or {})), func.overloadpacket.__name__
        if func.namespace == "npu":
            self.calls += 1
        elif not (func.is_view or name == "_unsafe_view" or "empty" in name):
            written = args[_SCATTERS[name]] if name in _SCATTERS else result
            if isinstance(written, torch.Tensor) and written.is_meta:
                self.written += written.nbytes
        return result


def meta_call(shape):
    tokens = math.prod(shape.canvas) + shape.text
    q = torch.empty(shape.batch, tokens, shape.heads, shape.head_size, device="meta").bfloat16()
    q = q.transpose(1, 2) if shape.heads_inside else q.transpose(1, 2).contiguous()
    window = shape.windows if len(shape.windows) > 1 else shape.windows[0]
    options = {name: getattr(shape, name) for name in ("canvas", "tile", "order", "text_first")}
    return normalize(q, q, q, window=window, **options)


def planned_on_the_host(args):
    """`schedules.steps` reads its own index tensors, so those cannot be meta tensors."""
    steps, hollow = schedules.steps, torch.empty(()).expand(args.q.shape)

    def on_meta(_, max_scores):
        for step in steps(args._replace(q=hollow, k=hollow, v=hollow), max_scores):
            yield schedules.Step(*(t if t is None else t.to("meta") for t in step))

    return mock.patch.object(schedules, "steps", on_meta)


def count(kernels, args):
    """The forward's `Traffic` and the backward's."""
    result = Result(torch.empty_like(args.q), torch.empty(args.q.shape[:3], device="meta"))
    grads = {name: torch.empty_like(args.q) for name in "qkv"}
    with planned_on_the_host(args):
        with Traffic() as forward:
            kernels.forward(None, args, result)
        with Traffic() as backward:
            kernels.backward(None, args, result, Upstream(result.out), grads)
    return forward, backward


@contextlib.contextmanager
def vendor_shapes():
    wheel = npu_wheel.fetch()
    schemas, shapes = wheel.schemas(), wheel.shape_functions()
    with torch.library._scoped_library("npu", "FRAGMENT") as library:
        for op in (*VENDOR_OPS, *SPARSE_OPS.values()):
            library.define(schemas[op])
            library.impl(op, shapes[op], "Meta")
        yield


def main():
    shapes = {
        w.name: w.shape for group in WORKLOADS.values() for w in group if w.op == "sliding_tile"
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="+", choices=shapes)
    names = parser.parse_args().workloads
    print("| Workload | Kernel | Forward calls | GB | Backward calls | GB |\n" + "|---" * 6 + "|")
    with vendor_shapes():
        for name in names:
            for label, kernels in (("gathering", tiled), ("sparse", sliding)):
                both = count(kernels, meta_call(shapes[name]))
                cells = " | ".join(f"{t.calls:,} | {t.written / 1e9:.1f}" for t in both)
                print(f"| {name} | {label} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
