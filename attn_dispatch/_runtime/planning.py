"""Finds the plan for a call."""

from collections.abc import Collection, Hashable
from typing import Any

import torch
from torch import Tensor

from attn_dispatch._runtime import indices
from attn_dispatch._runtime.binding import Call
from attn_dispatch._runtime.cache import Cache
from attn_dispatch._runtime.plan import Plan
from attn_dispatch._runtime.validation import describe_call
from attn_dispatch._select import notices, override, registry, selector
from attn_dispatch._select.choice import Choice

plans: Cache[Plan] = Cache()


def _signature(name: str, value: Any, index_names: Collection[str]) -> Hashable:
    """Everything about an argument that a plan may depend on."""
    if not isinstance(value, Tensor):
        if name in index_names and value is not None:
            return indices.from_literal(name, value).shape
        return repr(value)  # Unlike ==, it tells 1 from 1.0 and True, and takes lists.
    if value.layout != torch.strided or value.is_nested:
        return None  # Validation refuses it.
    return value.shape, value.stride(), value.dtype, value.device


def find_plan(call: Call, conditions: override.Conditions, backward_only: bool = False) -> Plan:
    """From the cache, or validated and chosen now."""
    spec, named, gradients = call
    index_names = spec.names("index")
    signatures = [_signature(name, value, index_names) for name, value in named.items()]
    key = (spec, conditions, gradients, backward_only, *named, *signatures)
    if (plan := plans.get(key)) is not None:
        return plan
    with registry.lock:
        problem = describe_call(call, conditions.deterministic)
        override.parse(conditions.request, conditions.catalog)  # Wrong even if nothing runs.
        if named[spec.tensors[0].name].is_meta or spec.needs_no_kernel(problem.args):
            choice = Choice(problem, (), None, None)
        else:
            choice = selector.choose(problem, conditions, backward_only=backward_only)
            selector.require(choice)
            notices.announce(choice, conditions)
        plan = Plan(call, choice, conditions)
        plans.put(key, plan)
    return plan
