"""Groups of gloo ranks that start once and then run any function of a test module."""

import datetime
import multiprocessing
import multiprocessing.connection
import os
import sys
import time
import traceback
import warnings

import torch
import torch.distributed as dist

SECONDS_TO_START = 180
SECONDS_PER_TEST = 120


def _serve(rank, size, store, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    warnings.filterwarnings("error", module="attn_dispatch")
    timeout = datetime.timedelta(seconds=SECONDS_TO_START)
    # Unless the name says "cpu", diffusers gathers on the GPU that a CUDA build of torch implies.
    dist.init_process_group("cpu:gloo", f"file://{store}", timeout, size, rank)
    pipe.send(None)
    while (job := pipe.recv()) is not None:
        function, args = job
        torch.manual_seed(0)
        try:
            function(*args)
            pipe.send(None)
        except BaseException:  # pytest's failures are not Exceptions.
            pipe.send(traceback.format_exc())
    dist.destroy_process_group()


class World:
    def __init__(self, size, folders):
        self.size, self.folders, self.ranks = size, folders, []

    def run(self, function, *args):
        """Call `function(*args)` on every rank; fail if any raises or does not return."""
        if not self.ranks:
            self._start()
        for _, pipe in self.ranks:
            pipe.send((function, args))
        self._wait(SECONDS_PER_TEST)

    def _start(self):
        # The server imports torch once for all ranks.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(
            ["pytest", "torch._dynamo", "attn_dispatch.distributed._dtensor"]
        )
        store = self.folders.mktemp("world") / "store"
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            arguments = (rank, self.size, store, theirs)
            process = context.Process(target=_serve, args=arguments, daemon=True)
            process.start()
            theirs.close()
            self.ranks.append((process, ours))
        self._wait(SECONDS_TO_START)

    def _wait(self, seconds):
        deadline = time.monotonic() + seconds
        waiting = {pipe: rank for rank, (_, pipe) in enumerate(self.ranks)}
        try:
            while waiting:
                ready = multiprocessing.connection.wait(waiting, deadline - time.monotonic())
                assert ready, f"ranks {list(waiting.values())} hang"
                for pipe in ready:
                    rank, failure = waiting.pop(pipe), pipe.recv()
                    assert failure is None, f"rank {rank} failed:\n{failure}"
        except BaseException:
            self.close(patience=0)  # The others may be inside a collective.
            raise

    def close(self, patience=10):
        ranks, self.ranks = self.ranks, []
        for _, pipe in ranks if patience else ():
            pipe.send(None)
        for process, _ in ranks:
            process.join(patience)
            process.kill()
            process.join()
