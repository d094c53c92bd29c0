"""What the torch ops do when they run, and on tensors without data.

Validation and selection happen here, at run time, so they add no guards on shapes or options.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn_dispatch._contract.kernel import Result
from attn_dispatch._contract.tensors import empty_dense, without_rank
from attn_dispatch._runtime import pins
from attn_dispatch._runtime.cache import Shortcuts
from attn_dispatch._runtime.memory import holds_its_values
from attn_dispatch._runtime.packing import NUMPY_SCALAR, Packed
from attn_dispatch._runtime.plan import Plan
from attn_dispatch._runtime.planning import find_plan
from attn_dispatch._runtime.tuning.session import tuned
from attn_dispatch._select import override, registry
from attn_dispatch._select.override import Conditions

# The ops pass the fields of a `Packed` as a plain tuple.
_Fields = Sequence[Any]


class _Route(NamedTuple):
    """From an op's tensors to a plan's values, which are picked from them and the constants."""

    plan: Plan
    pick: Callable[[Sequence[Any]], Sequence[Any]]
    constants: list[Any]


_routes: Shortcuts[_Route] = Shortcuts()


def _planned(
    packed: _Fields, context: Conditions | str, standalone: bool = False
) -> tuple[Plan, tuple[Any, ...]]:
    """The plan and its values. `context` is the conditions or their pin, `backend=` aside."""
    op, structure, tensors, ints, floats, gradients = packed
    key = (op, structure, gradients, context, standalone, *ints, *floats)
    for fits, (plan, pick, constants) in _routes.recent.get(key) or _routes.get(key) or ():
        if fits(*tensors):
            return plan, tuple(pick(tensors + constants))
    whole = Packed(*packed)
    call, backend = whole.unpack()
    conditions = pins.conditions_of(context) if isinstance(context, str) else context
    values = tuple(call.named.values())
    with registry.lock:
        plan = find_plan(call, override.narrowed(conditions, backend), standalone)
        if NUMPY_SCALAR not in structure and all(map(holds_its_values, tensors)):
            places = whole.places()
            slots = [places.get(name, len(tensors) + n) for n, name in enumerate(call.named)]
            constants = [None if name in places else value for name, value in call.named.items()]
            pick = operator.itemgetter(*slots) if slots[1:] else operator.itemgetter(slice(1))
            _routes.add(key, tensors, _Route(plan, pick, constants))
    return plan, values


def _forward(plan: Plan, values: tuple[Any, ...], seed: Tensor | None) -> list[Tensor]:
    if torch.is_grad_enabled():
        with torch.no_grad():
            return _forward(plan, values, seed)
    result = plan.forward(plan.args(values, seed))
    return list(result if plan.returns_stats else result[:2])  # type: ignore[arg-type]


def _backward(
    plan: Plan, values: tuple[Any, ...], seed: Tensor | None, saved: Sequence[Any], standalone: bool
) -> list[Tensor]:
    if torch.is_grad_enabled():
        with torch.no_grad():
            return _backward(plan, values, seed, saved, standalone)
    out, lse, grad_out, grad_lse = saved
    if standalone:
        plan.check_saved(out=out, grad_out=grad_out, lse=lse, grad_lse=grad_lse)
    grads = plan.backward(
        plan.args(values, seed), Result(out, lse.contiguous()), grad_out, grad_lse
    )
    return [without_rank(grads[name], plan.ranks[name]) for name in plan.gradients]


def forward(*arguments: Any) -> list[Tensor]:
    """Chooses under the conditions in force. If gradients are wanted, a ticket comes last."""
    *packed, seed = arguments
    plan, values = _planned(packed, override.conditions())
    if plan.measuring:
        plan = tuned(plan, Packed(*packed).unpack()[0])
    results = _forward(plan, values, seed)
    return [*results, pins.ticket_for(plan.conditions)] if plan.gradients else results


def backward(*arguments: Any) -> list[Tensor]:
    """Without a ticket it stands alone, and trusts nothing about the forward."""
    *packed, seed, ticket = arguments[:-4]
    standalone = ticket is None
    conditions = override.conditions() if standalone else pins.conditions_of(ticket)
    plan, values = _planned(packed, conditions, standalone)
    if standalone and plan.measuring:
        plan = tuned(plan, Packed(*packed).unpack()[0], arguments[-4:])
    return _backward(plan, values, seed, arguments[-4:], standalone)


def _planned_for_graph(
    packed: _Fields, pin: str, standalone: bool = False
) -> tuple[Plan, tuple[Any, ...]]:
    plan, values = _planned(packed, pin, standalone)
    if not plan.capturable:
        # New sizes run once before they are captured, and the next call fails its guard.
        pins.mark_uncapturable(*packed[:2])
    return plan, values


def forward_pinned(*arguments: Any) -> list[Tensor]:
    *packed, seed, pin = arguments
    return _forward(*_planned_for_graph(packed, pin), seed)


def backward_pinned(*arguments: Any) -> list[Tensor]:
    *packed, seed, pin, standalone = arguments[:-4]
    return _backward(*_planned_for_graph(packed, pin, standalone), seed, arguments[-4:], standalone)


def fake_pinned_forward(*arguments: Any) -> list[Tensor]:
    spec, named, _ = Packed(*arguments[:6]).unpack()[0]
    result = spec.new_result(named, bool(named.get("return_stats")))
    return [tensor for tensor in result if tensor is not None]


def fake_forward(*arguments: Any) -> list[Tensor]:
    results = fake_pinned_forward(*arguments)
    if Packed(*arguments[:6]).gradients:
        results.append(torch.empty((), dtype=torch.int64, device="cpu"))
    return results


def fake_backward(*arguments: Any) -> list[Tensor]:
    _, named, gradients = Packed(*arguments[:6]).unpack()[0]
    return [empty_dense(named[name]) for name in gradients]
