"""A worker process. The fork server imports this module, so that its workers start at once."""

from __future__ import annotations

import gc
import os
import time
import warnings
from multiprocessing.connection import Connection

# Asking CUDA itself whether there is a GPU would leave forked processes unable to use it.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
# The workers are the parallelism, so none needs a compile pool of its own.
os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
# The profiler that measures memory on the CPU logs every start and stop.
os.environ.setdefault("KINETO_LOG_LEVEL", "6")

import torch

from attn_dispatch import BackendWarning
from attn_dispatch.bench.measure import measure
from attn_dispatch.bench.peers import PEERS
from attn_dispatch.bench.plan import Job
from attn_dispatch.bench.results import Row

MEMORY_RETRIES = 3
SPARE_BYTES = 1 << 30


def _release(device: str) -> bool:
    """Frees cached memory for the other workers. False if a fault has ruined the CUDA context."""
    if device != "cuda":
        return True
    try:
        torch.cuda.synchronize()
        # Both steps are slow, so a little is left where it is.
        if torch.cuda.memory_allocated() > SPARE_BYTES:
            gc.collect()
        if torch.cuda.memory_reserved() > SPARE_BYTES:
            torch.cuda.empty_cache()
    except RuntimeError:
        return False
    return True


def _warm_up(job: Job, mode: str) -> list[Row]:
    for _ in range(MEMORY_RETRIES):
        rows = measure(job, mode, None)
        if not (rows[0].reason or "").startswith(torch.OutOfMemoryError.__name__):
            break
        _release(job.device)
        time.sleep(1)  # Other workers hold the memory, and not for long.
    return rows


def serve(connection: Connection) -> None:
    """Answers each (job, mode, seconds) with its rows, and whether this process can go on."""
    # What was imported before the fork is not garbage, and scanning it is slow.
    gc.freeze()
    os.dup2(2, 1)  # Whatever a peer prints must stay out of the JSON on standard output.
    warnings.simplefilter("ignore", BackendWarning)  # The rows say which backend ran.
    while True:
        try:
            job, mode, seconds = connection.recv()
        except EOFError:
            return
        if seconds is None:
            rows = _warm_up(job, mode)
        else:
            peer = PEERS.get((job.workload.op, job.contender))
            if peer and peer.retune and mode == job.workload.modes[0]:
                peer.retune()
            rows = measure(job, mode, seconds)
        connection.send((rows, _release(job.device)))
