"""Adds attention over further keys to results that are already there."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from attn_dispatch.plugin import Result, schedules


class Output(NamedTuple):
    """The attention of a step's queries over that step's keys alone."""

    step: schedules.Step
    out: Tensor
    lse: Tensor


class Gradients(NamedTuple):
    """A step's share of the gradients, under the LSE and the output of all keys."""

    step: schedules.Step
    q: Tensor
    k: Tensor
    v: Tensor


def merge_outputs(result: Result, parts: Iterable[Output]) -> None:
    """Every query of a part must see a key in it."""
    for step, out, lse in parts:
        earlier = step.read_queries(result.lse)
        lead = (lse - earlier)[..., None]
        merged = (step.read_queries(result.out) * (-lead).sigmoid()).addcmul_(out, lead.sigmoid())
        step.write_queries(result.out, merged)
        step.write_queries(result.lse, torch.logaddexp(earlier, lse))


def add_gradients(grads: Mapping[str, Tensor], parts: Iterable[Gradients]) -> None:
    """A key is in many parts, so its gradients are summed in fp32."""
    totals: dict[str, Tensor] = {}
    for step, grad_q, *of_keys in parts:
        step.write_queries(grads["q"], step.read_queries(grads["q"]).add_(grad_q))
        for name, grad in zip("kv", of_keys, strict=True):
            if name not in totals:
                total = grads[name].new_empty(grads[name].shape, dtype=torch.float32)
                totals[name] = total.copy_(grads[name])
            step.add_keys(totals[name], grad)
    for name, total in totals.items():
        grads[name].copy_(total)
