"""From a caller's values to the Args that a kernel takes."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from attn_dispatch import dropout
from attn_dispatch._contract.kernel import Problem
from attn_dispatch._contract.spec import TensorArg
from attn_dispatch._contract.tensors import with_rank
from attn_dispatch._runtime import indices
from attn_dispatch._runtime.binding import Call
from attn_dispatch._runtime.validation import describe_call
from attn_dispatch._select import override, registry

_new_tuple = tuple.__new__


def needs_copy(arg: TensorArg, value: object, device: torch.device) -> bool:
    """Whether a kernel gets a copy of this argument, and not the caller's tensor."""
    if arg.role == "factor" and isinstance(value, Tensor):
        return value.dtype != torch.float32 or not value.is_contiguous()
    return arg.role == "index" and indices.needs_copy(value, device)


class Arguments:
    """Builds the Args of every call that has this one's names, order and problem."""

    def __init__(self, call: Call, problem: Problem) -> None:
        spec, named, meta = call.spec, call.named, problem.args
        self.spec, self.problem, self.args_type = spec, problem, type(meta)
        self.device: torch.device = named[spec.tensors[0].name].device
        present = [arg for arg in spec.tensors if isinstance(getattr(meta, arg.name), Tensor)]
        self._tensors = [(meta._fields.index(arg.name), arg) for arg in present]
        self.tensor_names = tuple(arg.name for arg in present)
        """The fields that hold a tensor, which autograd sees. The rest never change."""
        places = [place for place, _ in self._tensors]
        self.tensors_of = operator.itemgetter(*places if places[1:] else [slice(1)])
        # Args are picked in one step from some values followed by these constants.
        self._constants = tuple(None if n in places else field for n, field in enumerate(meta))
        self._pick, self._pick_saved = self._picker(list(named)), self._picker(self.tensor_names)
        self._has_indices = any(arg.role == "index" for arg in present)
        self.copied = [a.name for a in present if needs_copy(a, named.get(a.name), self.device)]
        """The arguments of which the Args hold a copy."""
        reshaped = [
            arg
            for arg in present
            if getattr(named.get(arg.name), "ndim", None) != getattr(meta, arg.name).ndim
        ]
        self._adapts = bool(
            self.copied or reshaped or (self._has_indices and self.device.type == "cpu")
        )
        # A literal with few values is converted once for each, if nothing else needs adapting.
        adapted = [
            (place, arg)
            for place, arg in self._tensors
            if arg.role == "index" or arg.name in self.copied or arg in reshaped
        ]
        self._literal_place: int | None = None
        self._literals: dict[str, Tensor] = {}
        if len(adapted) == 1:
            place, arg = adapted[0]
            if arg.stays_on_host and not isinstance(named[arg.name], Tensor):
                self._literal_place = place

    def _picker(self, names: Sequence[str]) -> Any:
        places = {name: place for place, name in enumerate(names) if name in self.tensor_names}
        fields = enumerate(self.args_type._fields, len(names))
        return operator.itemgetter(*(places.get(name, constant) for constant, name in fields))

    def with_tensors(self, tensors: tuple[Tensor | None, ...]) -> Any:
        """Undoes `tensors_of`."""
        return _new_tuple(self.args_type, self._pick_saved(tensors + self._constants))

    def args(self, values: tuple[Any, ...], seed: Tensor | None = None) -> Any:
        """The kernel's Args from the caller's values, which come in the order first seen."""
        args = _new_tuple(self.args_type, self._pick(values + self._constants))
        if self._adapts or (self._has_indices and override.checks_device_values()):
            place = self._literal_place
            return self._adapted(args, seed) if place is None else self._with_literal(args, place)
        return args

    def _with_literal(self, args: Any, place: int) -> Any:
        key = repr(args[place])
        if key not in self._literals:
            self._literals[key] = self._adapted(args, None)[place]
        return _new_tuple(self.args_type, (*args[:place], self._literals[key], *args[place + 1 :]))

    def _adapted(self, args: Any, seed: Tensor | None) -> Any:
        spec, fields = self.spec, list(args)
        for place, arg in self._tensors:
            value = fields[place]
            if arg.role == "seed":
                fields[place] = dropout.draw_seed(self.device) if seed is None else seed
            elif value is not None:
                tensor = (
                    value if isinstance(value, Tensor) else indices.from_literal(arg.name, value)
                )
                fields[place] = with_rank(tensor, arg.ndim)
        if self._has_indices:
            indices.check_values(spec, _new_tuple(self.args_type, fields), self.device)
        for place, arg in self._tensors if self.copied else ():
            if arg.name not in self.copied:
                continue
            tensor, literal = fields[place], not isinstance(args[place], Tensor)
            if arg.role == "factor":
                fields[place] = tensor.float().contiguous()
            else:
                copy = indices.for_host if arg.stays_on_host else indices.for_kernel
                fields[place] = copy(spec.name, arg.name, tensor, literal, self.device)
        return _new_tuple(self.args_type, fields)


def kernel_args(op: str, named: Mapping[str, Any], seed: Tensor | None = None) -> Any:
    """The validated Args that a kernel would get for arguments given by name."""
    call = Call(registry.op_spec(op), named)
    return Arguments(call, describe_call(call)).args(tuple(named.values()), seed)
