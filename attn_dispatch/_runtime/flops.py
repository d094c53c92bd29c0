"""Tells `torch.utils.flop_counter` what the torch ops compute."""

import importlib.abc
import importlib.machinery
import importlib.util
import itertools
import sys
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from attn_dispatch._contract.checks import LARGEST_INTEGER
from attn_dispatch._contract.errors import InvalidInputError
from attn_dispatch._contract.tensors import with_rank
from attn_dispatch._runtime import indices
from attn_dispatch._runtime.arguments import kernel_args
from attn_dispatch._runtime.memory import holds_its_values
from attn_dispatch._runtime.packing import Packed
from attn_dispatch._runtime.symbolic import at_example_sizes
from attn_dispatch._runtime.validation import describe_call

_COUNTER = "torch.utils.flop_counter"


def _most_flops(packed: Packed) -> int:
    """For meta tensors: the count with every mask and length as generous as it can be."""
    call = packed.unpack()[0]
    spec, meta = call.spec, describe_call(call).args
    assert spec.flops is not None

    def filled(name: str, value: int) -> Tensor:
        twin = getattr(meta, name)
        return torch.full((), value, dtype=twin.dtype, device="cpu").expand(twin.shape)

    known, unknown = {}, []
    for arg in spec.tensors:
        if not isinstance(getattr(meta, arg.name), Tensor):
            continue
        given = call.named.get(arg.name)
        if arg.role != "index":
            known[arg.name] = filled(arg.name, 1)
        elif isinstance(given, Tensor) and arg.stays_on_host:  # It is small: try every corner.
            corners = itertools.product((0, LARGEST_INTEGER), repeat=given.numel())
            shape = getattr(meta, arg.name).shape
            unknown.append([(arg.name, torch.tensor(c, device="cpu").view(shape)) for c in corners])
        elif isinstance(given, Tensor):
            unknown.append([(arg.name, filled(arg.name, n)) for n in (0, LARGEST_INTEGER)])
        else:
            known[arg.name] = with_rank(indices.from_literal(arg.name, given), arg.ndim)
    extremes = itertools.product(*unknown)
    return max(spec.flops(meta._replace(**known, **dict(extreme))) for extreme in extremes)


def _forward_flops(*arguments: Any, out_val: object = None) -> int:
    packed = Packed(*arguments[:6])
    spec, named, _ = packed.unpack()[0]
    if spec.flops is None:
        return 0
    if all(holds_its_values(tensor) and not tensor.is_meta for tensor in packed.tensors):
        with torch.no_grad():
            return spec.flops(kernel_args(packed.op, named, seed=arguments[6]))
    try:
        return at_example_sizes(packed, _most_flops, unknown=0)
    except InvalidInputError:
        return 0  # Inductor asks too, while it compiles. The call raises when it runs.


def _backward_flops(*arguments: Any, out_val: object = None) -> int:
    # Five products to the forward's two, as torch counts for SDPA.
    return _forward_flops(*arguments) * 5 // 2


class _AfterImport(importlib.abc.MetaPathFinder):
    """Runs an action on the counter's module when somebody imports it."""

    def __init__(self, action: Callable[[ModuleType], None]) -> None:
        self._action, self._searching = action, False

    def find_spec(self, name: str, *_: Any) -> importlib.machinery.ModuleSpec | None:
        if name != _COUNTER or self._searching:
            return None
        self._searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_act(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == _COUNTER:  # A frozen application has one loader for all.
                self._action(module)

        spec.loader.exec_module = execute_and_act
        return spec


def register(forwards: Iterable[Any], backwards: Iterable[Any]) -> None:
    """The counter imports Triton, so this waits for its import instead of causing it."""

    def add_formulas(counter: ModuleType) -> None:
        counter.register_flop_formula(list(forwards), get_raw=True)(_forward_flops)
        counter.register_flop_formula(list(backwards), get_raw=True)(_backward_flops)

    if _COUNTER in sys.modules:
        add_formulas(sys.modules[_COUNTER])
    else:
        sys.meta_path.insert(0, _AfterImport(add_formulas))
