"""A repeated call fills in only addresses, so all else that differs must make another problem."""

import contextlib

import pytest
import torch

import attn_dispatch as ad
from attn_dispatch._contract.device import KNOWN_DEVICES
from attn_dispatch._select import registry
from attn_dispatch.testing import Maker, pretend_device
from attn_dispatch.testing.cases import floyd
from attn_dispatch_sm90 import abi, library, torch_private


class Library:
    """Notes all of each call, with only whether an address is there."""

    def __init__(self):
        self.calls = []

    def attn_sm90_probe(self):
        return None

    def attn_sm90_run_floyd(self, call):
        self.calls.append(described(call))


def described(struct):
    fields = {}
    for name, _ in struct._fields_:
        value = getattr(struct, name)
        if name in ("data", "seed", "lse", "row_max", "grad_lse"):
            fields[name] = bool(value)
        elif hasattr(value, "_fields_"):
            fields[name] = described(value)
        else:
            fields[name] = list(value) if name == "strides" else value
    return fields


@pytest.fixture
def calls(monkeypatch):
    stand_in = Library()
    monkeypatch.setattr(library, "installed", lambda: stand_in)
    monkeypatch.setattr(torch_private, "stream_handle", lambda device: 0)
    registry.missing_software.cache_clear()
    with pretend_device(KNOWN_DEVICES["h100"]):
        yield stand_in.calls
    registry.missing_software.cache_clear()


def turned(tensor):
    return tensor.transpose(2, 3).contiguous().transpose(2, 3)


def shifted(tensor):
    return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)


def variants():
    """Calls of one shape, each of which differs from the first in one thing."""
    make = Maker(torch.float16, "cpu")
    first = floyd.operands(make, 2, 2, 3, 3, 3, 8) | {
        "dropout_p": 0.25,
        "lengths": make.ints([3, 2]),
    }
    first |= {"mask": make.chance(2, 1, 3, 3, 3), "bias": make.randn(2, 2, 3, 3, 3).float()}
    changes = [
        *({name: turned(first[name])} for name in (*floyd.NAMES, "mask", "bias")),
        {"k_jk": shifted(turned(first["k_jk"]))},
        {"k_jk": shifted(first["k_jk"].transpose(2, 3)).transpose(2, 3)},
        {"bias": first["bias"].half()},
        {"bias": first["bias"][:1].half().expand(2, -1, -1, -1, -1)},
        {"lengths": first["lengths"].long()},
        {"lengths": make.ints([[3, 0], [2, 0]])[:, 0]},
        {"lengths": make.ints([[3, 0], [2, 0]], torch.uint8)[:, 0]},
        {"lengths": make.ints([2]).expand(2)},
        {"lengths": [3, 1]},
        *({name: None} for name in ("mask", "bias", "lengths")),
        *({"dropout_p": p} for p in (0.0, 0.5)),
        *({name: number} for name in ("scale", "softcap") for number in (2.0, 3.0)),
        {"grad_out": turned},
        {"grad_out": shifted},
        {"saved": lambda tensor: turned(tensor) if tensor.ndim == 5 else tensor},
        {"saved": lambda tensor: turned(tensor) if tensor.dtype == torch.bool else tensor},
    ]
    return [first, *(first | change for change in changes)]


def train(grad_out=torch.clone, saved=None, **call):
    leaves = {name: call[name].detach().requires_grad_() for name in floyd.NAMES}
    hooks = torch.autograd.graph.saved_tensors_hooks(saved, lambda tensor: tensor)
    with hooks if saved else contextlib.nullcontext():
        out = ad.floyd(**call | leaves, backend="sm90")
    torch.autograd.grad(out, list(leaves.values()), grad_out(torch.ones_like(out)))


def test_a_call_does_not_depend_on_those_before_it(calls):
    alone = []
    for call in variants():
        registry.changed()  # Forgets every problem.
        train(**call)
        alone.append(calls[-2:])
    assert [call["direction"] for call in calls[-2:]] == [abi.FORWARD, abi.BACKWARD]
    registry.changed()
    for call, wanted in zip(variants() * 2, alone * 2, strict=True):
        train(**call)
        assert calls[-2:] == wanted
