"""From a caller's values to the Args that a kernel takes."""

import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from attn_dispatch import dropout
from attn_dispatch._contract.kernel import Problem
from attn_dispatch._contract.tensors import with_rank
from attn_dispatch._runtime import indices
from attn_dispatch._runtime.binding import Call
from attn_dispatch._runtime.validation import describe_call
from attn_dispatch._select import override, registry

_new_tuple = tuple.__new__


class Arguments:
    """Builds the Args of every call that has this one's names, order and problem."""

    def __init__(self, call: Call, problem: Problem) -> None:
        spec, named, meta = call.spec, call.named, problem.args
        self.spec, self.problem, self.args_type = spec, problem, type(meta)
        self.device: torch.device = named[spec.tensors[0].name].device
        # Autograd sees the fields up to the last tensor present; the rest never change.
        self.tensor_count = max(n for n in range(len(spec.tensors)) if meta[n] is not None) + 1
        self.tensor_names = meta._fields[: self.tensor_count]
        self.fixed_fields = tuple(meta[self.tensor_count :])
        # Args are picked in one step from the caller's values followed by these constants.
        self._constants = (None, *self.fixed_fields)
        places = {name: place for place, name in enumerate(named)}
        slots = [places.get(name, len(named)) for name in self.tensor_names]
        self._pick = operator.itemgetter(
            *slots, *range(len(named) + 1, len(named) + len(self._constants))
        )
        given = [name for name in spec.names("index") if getattr(meta, name) is not None]
        self._has_indices = bool(given)
        self.copied = [name for name in given if indices.needs_copy(named.get(name), self.device)]
        """The index arguments of which the Args hold a copy."""
        self._adapts = bool(self.copied or (given and self.device.type == "cpu")) or any(
            twin is not None and getattr(named.get(name), "ndim", None) != twin.ndim
            for name, twin in zip(self.tensor_names, meta, strict=False)
        )

    def args(self, values: tuple[Any, ...], seed: Tensor | None = None) -> Any:
        """The kernel's Args from the caller's values, which come in the order first seen."""
        args = _new_tuple(self.args_type, self._pick(values + self._constants))
        if self._adapts or (self._has_indices and override.checks_device_values()):
            return self._adapted(args, seed)
        return args

    def _adapted(self, args: Any, seed: Tensor | None) -> Any:
        spec, fields = self.spec, list(args)
        for place, arg in enumerate(spec.tensors):
            value = fields[place]
            if arg.role == "seed" and args.dropout_p:
                fields[place] = dropout.draw_seed(self.device) if seed is None else seed
            elif value is not None:
                tensor = (
                    value if isinstance(value, Tensor) else indices.from_literal(arg.name, value)
                )
                fields[place] = with_rank(tensor, arg.ndim)
        if self._has_indices:
            indices.check_values(spec, _new_tuple(self.args_type, fields), self.device)
        for name in self.copied:
            place = self.tensor_names.index(name)
            literal = not isinstance(args[place], Tensor)
            fields[place] = indices.for_kernel(spec.name, name, fields[place], literal, self.device)
        return _new_tuple(self.args_type, fields)


def kernel_args(op: str, named: Mapping[str, Any], seed: Tensor | None = None) -> Any:
    """The validated Args that a kernel would get for arguments given by name."""
    call = Call(registry.op_spec(op), named)
    return Arguments(call, describe_call(call)).args(tuple(named.values()), seed)
