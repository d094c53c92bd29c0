"""The yardstick of a workload that allows 8 bits: the same call without the permission."""

from __future__ import annotations

from functools import partial
from typing import Any

import attn_dispatch
from attn_dispatch._contract.approximation import QUANTIZABLE_OPS
from attn_dispatch.bench.peers.base import DeclinedError, Peer, Runner
from attn_dispatch.bench.workloads import SIXTEEN_BITS


def _prepare(op: str, args: Any) -> Runner:
    if not args.allow_8bit:
        raise DeclinedError("it is run only on workloads that allow 8 bits")
    call: Any = attn_dispatch.call
    return Runner(partial(call, op, **args._replace(allow_8bit=False)._asdict()))


PEERS = tuple(
    Peer(SIXTEEN_BITS, op, partial(_prepare, op), devices=("cuda", "cpu")) for op in QUANTIZABLE_OPS
)
