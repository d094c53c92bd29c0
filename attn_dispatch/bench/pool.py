"""Compiles in many processes at once, then times in one of them at a time.

Each job is timed by the process that warmed it up, since tracing a compiled peer again costs
seconds even with a full disk cache. A contender that crashes or hangs takes only that process with
it.
"""

from __future__ import annotations

import multiprocessing
import os
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from multiprocessing.connection import Connection, wait
from typing import Any

import torch

from attn_dispatch.bench.measure import blank_row
from attn_dispatch.bench.peers import PEERS
from attn_dispatch.bench.plan import Job
from attn_dispatch.bench.results import Row

MEMORY_PER_WORKER = 8 << 30
# Of a time limit, the share after which no further job is warmed up.
WARM_UP_SHARE = 0.5
# A row counts as hung after this share of the limit, but within these seconds.
ROW_SHARE = 0.3
ROW_SECONDS = (50.0, 900.0)
GRACE_SECONDS = 0.5

Announce = Callable[[str, Job], None]
"""Told of each job that is about to be "compiling" or "timing"."""


def _context() -> Any:
    """Without a fork server, as on Windows, each worker does its own importing."""
    serves = "forkserver" in multiprocessing.get_all_start_methods()
    return multiprocessing.get_context("forkserver" if serves else "spawn")


def start_server(device: str) -> None:
    """Starts importing what workers need, in the background."""
    if _context().get_start_method() != "forkserver":
        return
    from multiprocessing import forkserver

    compilers = ["torch._inductor.compile_fx", "triton"] if device == "cuda" else []
    _context().set_forkserver_preload(["attn_dispatch.bench.worker", *compilers])
    forkserver.ensure_running()


def default_workers(device: str) -> int:
    if device != "cuda":
        return 1
    memory = torch.cuda.get_device_properties(device).total_memory
    return max(1, min(os.cpu_count() or 1, memory // MEMORY_PER_WORKER))


def _serve(connection: Connection) -> None:
    from attn_dispatch.bench.worker import serve  # It changes the environment: not in the parent.

    serve(connection)


class _Worker:
    """A process that is started when needed, and again after it has died."""

    def __init__(self, patience: float) -> None:
        self.patience = patience
        self.process: multiprocessing.process.BaseProcess | None = None

    def send(self, job: Job, mode: str, seconds: float | None) -> None:
        if self.process is None:
            self.connection, other_end = _context().Pipe()
            process = _context().Process(target=_serve, args=(other_end,), daemon=True)
            process.start()
            self.process = process
            other_end.close()
        self.job, self.mode, self.due = job, mode, time.monotonic() + self.patience
        self.connection.send((job, mode, seconds))

    def receive(self) -> list[Row]:
        reason = f"no answer in {self.patience:.0f} s"
        try:
            if self.connection.poll(max(0, self.due - time.monotonic())):
                rows: list[Row]
                rows, healthy = self.connection.recv()
                if not healthy:
                    self.stop()
                return rows
        except (EOFError, ConnectionError):
            reason = "its process crashed"
        self.stop()
        if self.job.companions:
            reason += f", which {', '.join(self.job.contenders)} shared"
        lost = replace(blank_row(self.job, self.mode), status="failed", reason=reason)
        return [replace(lost, contender=name) for name in self.job.contenders]

    def dismiss(self) -> None:
        """Lets an idle process end by itself, and so clean up."""
        if self.process is not None:
            self.connection.close()

    def stop(self) -> None:
        if self.process is not None:
            self.dismiss()
            self.process.join(GRACE_SECONDS)
            self.process.kill()
            self.process = None


def _slow_first(jobs: Sequence[Job]) -> deque[Job]:
    def quick(job: Job) -> tuple[bool, int]:
        peers = (PEERS.get((job.workload.op, name)) for name in job.contenders)
        return not any(peer and peer.compiles for peer in peers), -len(job.workload.modes)

    return deque(sorted(jobs, key=quick))


def _warm_up(
    jobs: Sequence[Job], workers: Sequence[_Worker], until: float, announce: Announce
) -> tuple[dict[Job, _Worker], dict[tuple[Job, str], list[Row]]]:
    """Returns who warmed each job up, and the rows that cost a worker its life."""
    waiting, idle = _slow_first(jobs), list(workers)
    busy: list[_Worker] = []
    owners: dict[Job, _Worker] = {}
    fatal: dict[tuple[Job, str], list[Row]] = {}
    while True:
        while waiting and idle and time.monotonic() < until:
            job, worker = waiting.popleft(), idle.pop()
            announce("compiling", job)
            worker.send(job, job.workload.modes[0], None)
            owners[job] = worker
            busy.append(worker)
        if not busy:
            return owners, fatal
        soonest = min(worker.due for worker in busy)
        ready = wait([worker.connection for worker in busy], max(0, soonest - time.monotonic()))
        for worker in [w for w in busy if w.connection in ready or w.due <= time.monotonic()]:
            rows, job = worker.receive(), worker.job
            if worker.process is None:
                fatal[job, worker.mode] = rows
            if later := job.workload.modes[job.workload.modes.index(worker.mode) + 1 :]:
                worker.send(job, later[0], None)
            else:
                busy.remove(worker)
                idle.append(worker)


def run(
    jobs: Sequence[Job],
    workers: int,
    seconds: float | None,
    time_limit: float,
    announce: Announce,
) -> Iterator[Row]:
    """Yields rows as they are measured, each for `seconds`, or if None for its workload's own.

    After `time_limit` seconds no further job is started.
    """
    start = time.monotonic()
    patience = min(max(ROW_SECONDS[0], ROW_SHARE * time_limit), ROW_SECONDS[1])
    pool = [_Worker(patience) for _ in range(workers)]
    try:
        until = start + WARM_UP_SHARE * time_limit
        owners, fatal = _warm_up(jobs if workers > 1 else (), pool, until, announce)
        for job in sorted(jobs, key=lambda job: job not in owners):
            if time.monotonic() > start + time_limit:
                return
            announce("timing", job)
            worker = owners.get(job, pool[0])
            for mode in job.workload.modes:
                if (job, mode) in fatal:
                    yield from fatal[job, mode]
                else:
                    worker.send(job, mode, job.workload.seconds if seconds is None else seconds)
                    yield from worker.receive()
    finally:
        for worker in pool:
            worker.dismiss()
        for worker in pool:
            worker.stop()
