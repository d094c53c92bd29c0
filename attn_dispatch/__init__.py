"""Structured attention on the best kernel that the machine has.

Each op has a function of its own, which is `call` with the op's name. All five take:

- `scale`: What the scores are multiplied by. None means `D ** -0.5`.
- `return_lse`: Return `(out, lse)`, where the LSE is the log-sum-exp of each query's scores.
- `backend`: A name, or names in order of preference. Nothing outside them is used.
"""

from typing import Any

import torch

from attn_dispatch._contract.device import Device
from attn_dispatch._contract.errors import BackendWarning, InvalidInputError, NoBackendError
from attn_dispatch._runtime import sharded as _sharded
from attn_dispatch._runtime.dispatch import backward, call, explain
from attn_dispatch._runtime.functions import (
    block_sparse,
    floyd,
    sliding_chunk_2d,
    sliding_tile,
    split_k,
)
from attn_dispatch._runtime.merge import merge
from attn_dispatch._runtime.tuning.session import load_tuning, tune
from attn_dispatch._select.choice import Choice, Verdict
from attn_dispatch._select.inventory import BackendStatus, backends, devices
from attn_dispatch._select.override import use_backend

__version__ = "0.2.0"

__all__ = [
    "BackendStatus",
    "BackendWarning",
    "Choice",
    "Device",
    "InvalidInputError",
    "NoBackendError",
    "Verdict",
    "backends",
    "backward",
    "block_sparse",
    "call",
    "devices",
    "explain",
    "floyd",
    "load_tuning",
    "merge",
    "sliding_chunk_2d",
    "sliding_tile",
    "split_k",
    "tune",
    "use_backend",
]


def _call_sharded(op: str, args: Any, kwargs: Any, backend: Any) -> Any:
    # Imported only now, because DTensor is slow to import, and `_compiled` imports Dynamo.
    if torch.compiler.is_dynamo_compiling():
        from attn_dispatch.distributed._compiled import call_outside_graph

        return call_outside_graph(op, *args, backend=backend, **kwargs)
    from attn_dispatch.distributed._dtensor import call_sharded

    return call_sharded(op, args, kwargs, backend)


_sharded.call = _call_sharded
