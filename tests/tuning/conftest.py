import contextlib

import pytest
import torch
from helpers import backend, kernel

import attn_dispatch as ad
from attn_dispatch._runtime.tuning.stopwatch import Stopwatch


class Field:
    """Made-up backends whose runs are logged, and cost what a test says instead of real time."""

    def __init__(self, stack):
        self.stack, self.log, self.costs = stack, [], {}

    def add(self, name, forward=None, backward=None, op="split_k", after=None, **fields):
        """`after(*call)` may spoil what a kernel has written."""
        kernels = []
        for direction, ms in (("forward", forward), ("backward", backward)):
            if ms is not None:
                self.costs[f"{name} {direction}"] = ms
                run = kernel(op, direction, self.log, f"{name} {direction}").run
                both = run if after is None else lambda *call, run=run: (run(*call), after(*call))
                kernels.append(kernel(op, direction, run=both, **fields))
        self.stack.enter_context(backend(name, *kernels))

    def cost_of(self, step):
        before = len(self.log)
        step()
        cost = self.costs[self.log[-1]] if self.log[before:] else self.costs.get("reference", 100.0)
        ms = cost() if callable(cost) else cost
        return ms if isinstance(ms, tuple) else (ms, 0.0)

    def ran(self, function, *args, **kwargs):
        """The made-up kernels that a call runs, its backward included."""
        self.log.clear()
        out = function(*args, **kwargs)
        if out.requires_grad:
            out.sum().backward()
        return list(self.log)


@pytest.fixture(autouse=True)
def _no_table():
    torch.compiler.reset()
    yield
    ad.load_tuning(None)


@pytest.fixture
def field(monkeypatch):
    with contextlib.ExitStack() as stack:
        made = Field(stack)
        monkeypatch.setattr(Stopwatch, "_by_the_clock", lambda _, step: made.cost_of(step))
        yield made


@pytest.fixture
def rivals(field):
    """The default, `old`, has the better backward, and `new` the better forward."""
    field.add("old", 20.0, 30.0, rank=20)
    field.add("new", 10.0, 60.0, rank=10)
    return field


@pytest.fixture
def qkv():
    def make(keys=12, grad=False, queries=2, dtype=torch.float32):
        source = torch.Generator().manual_seed(keys)
        shapes = [(1, 2, length, 16) for length in (queries, keys, keys)]
        return [torch.randn(s, generator=source).to(dtype).requires_grad_(grad) for s in shapes]

    return make
