"""The `cudnn` backend: the block-sparse kernels of NVIDIA's cuDNN frontend."""

import functools

import torch

from attn_dispatch.plugin import Backend, Direction, Kernel, Target, hookimpl, lazy
from attn_dispatch_cudnn import library, limits, ranks
from attn_dispatch_cudnn.architectures import ARCHITECTURES

_OPTIONS = {
    "block_sparse": {"kv_block_sizes", "block_size"},
    "sliding_tile": {"text_len", "text_first"},
}


def _kernel(op: str, direction: Direction) -> Kernel:
    served = {name: a.formats[direction] for name, a in ARCHITECTURES.items()}
    forward = direction == "forward"
    return Kernel(
        op=op,
        direction=direction,
        run=lazy(f"attn_dispatch_cudnn.calls:{direction}"),
        rank=ranks.rank,
        targets=[Target("cuda", "nvidia", [name for name, formats in served.items() if formats])],
        dtypes=(torch.float16, torch.bfloat16) if forward else (torch.bfloat16,),
        head_sizes=(64, 96, 128) if forward else (64, 128),
        # The library's backward takes no gradient of the LSE, and sums with atomics.
        options={*_OPTIONS[op], "return_lse"} if forward else _OPTIONS[op],
        deterministic=forward,
        requires=library.REQUIRES,
        check=functools.partial(limits.objections, direction=direction),
        capturable=True,
    )


KERNELS = tuple(_kernel(op, direction) for op in _OPTIONS for direction in ("forward", "backward"))


@hookimpl
def attn_dispatch_backends() -> list[Backend]:
    return [
        Backend(
            name="cudnn",
            api_version=1,
            kernels=KERNELS,
            probe=library.probe,
            optional=True,
            load=library.load,
        )
    ]
