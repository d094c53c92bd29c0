"""How a call travels through a torch op.

Its arguments go as lists of tensors, ints and floats, with a string that gives their structure.
So one op serves all of ours and those of plugins, and ints may be symbolic. Exported programs
store this form: it may grow, but never change.
"""

import ast
import functools
import numbers
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn_dispatch._contract.errors import InvalidInputError
from attn_dispatch._runtime.binding import Call
from attn_dispatch._select import registry

SCHEMA = "str op, str structure, Tensor[] tensors, SymInt[] ints, float[] floats, str gradients"
NUMPY_SCALAR = "b''"


class Packed(NamedTuple):
    """The arguments that SCHEMA lists."""

    op: str
    structure: str
    tensors: Sequence[Any]
    ints: Sequence[Any]
    floats: Sequence[Any]
    gradients: str

    def unpack(self) -> tuple[Call, Any]:
        """The call, and its `backend` argument."""
        lists = map(iter, (self.tensors, self.ints, self.floats))
        supplies: dict[Any, Iterator[Any]] = dict(zip((type(...), int, float), lists, strict=True))
        named = {name: _fill(shape, supplies) for name, shape in _parse(self.structure).items()}
        backend = named.pop("backend")
        gradients = tuple(self.gradients.split(",")) if self.gradients else ()
        return Call(registry.op_spec(self.op), named, gradients), backend

    def places(self) -> dict[str, int]:
        """Where each tensor argument is among `tensors`."""
        named = self._replace(tensors=map(_Place, range(len(self.tensors)))).unpack()[0].named  # type: ignore[arg-type]
        return {name: int(place) for name, place in named.items() if type(place) is _Place}


class _Place(int):
    pass


def _encode(name: str, value: Any, tensors: list[Any], ints: list[Any], floats: list[Any]) -> str:
    """A Python literal with `...`, 0, 0.0 and b'' for tensors, ints, floats and NumPy scalars."""
    if isinstance(value, Tensor):
        tensors.append(value)
        return "..."
    if value is None or isinstance(value, bool | str):
        return repr(value)
    if isinstance(value, int | torch.SymInt | numbers.Integral):
        if isinstance(value, int) and not -(2**63) <= value < 2**63:
            raise InvalidInputError(f"`{name}` has the value {value}; traced code takes 64 bits.")
        ints.append(value)
        return "0"
    if isinstance(value, float | torch.SymFloat | numbers.Real):
        floats.append(value)
        return "0.0"
    if isinstance(value, list | tuple):
        return "(" + "".join([_encode(name, v, tensors, ints, floats) + "," for v in value]) + ")"
    if type(value).__module__ == "numpy" and value.ndim == 0:  # Dynamo makes these graph inputs.
        tensors.append(torch.as_tensor(value))
        return NUMPY_SCALAR
    raise InvalidInputError(f"`{name}` is of type {type(value).__name__}; expected plain data.")


def pack(
    op: str, named: Mapping[str, Any], gradients: Sequence[str], backend: object
) -> tuple[Any, ...]:
    """The fields of a `Packed`."""
    tensors: list[Tensor] = []
    ints: list[int] = []
    floats: list[float] = []
    items = [
        f"'{name}':" + _encode(name, value, tensors, ints, floats)
        for name, value in {**named, "backend": backend}.items()
    ]
    # AOTInductor passes None for an empty list of ints. A spare one is never read.
    return op, "{" + ",".join(items) + "}", tensors, ints or [0], floats, ",".join(gradients)


_parse = functools.lru_cache(maxsize=256)(ast.literal_eval)


def _fill(shape: Any, supplies: Mapping[type, Iterator[Any]]) -> Any:
    if isinstance(shape, tuple):
        return tuple([_fill(part, supplies) for part in shape])
    if isinstance(shape, bytes):
        scalar = next(supplies[type(...)])
        return scalar.item() if type(scalar) is Tensor else scalar
    return next(supplies[type(shape)]) if type(shape) in supplies else shape
