"""Names a problem for a tuning table, so that calls of about the same cost share an entry."""

import functools
import math
import numbers
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from attn_dispatch._contract.device import Device
from attn_dispatch._contract.kernel import Problem
from attn_dispatch._contract.spec import OpSpec
from attn_dispatch._select import registry
from attn_dispatch._select.choice import Verdict
from attn_dispatch._select.software import installed_version
from attn_dispatch._select.table import Contender

# Up to here an integer option is taken for a setting, and beyond it for a length.
_LARGEST_SETTING = 64


def bucket(size: int) -> int:
    """The next of 1, 2, 3, 4, 6, 8, 12, 16, 24..."""
    if size <= 2:
        return size
    power = 1 << (size - 1).bit_length()
    return power * 3 // 4 if size <= power * 3 // 4 else power


@functools.lru_cache(maxsize=256)
def _tensor(role: str, shape: tuple[int, ...], dtype: torch.dtype) -> str:
    exact = set()
    if role == "value":  # The head size, and the heads.
        exact = {len(shape) - 1, 1} if len(shape) >= 4 else {len(shape) - 1}
    sizes = [size if axis in exact else bucket(size) for axis, size in enumerate(shape)]
    suffix = f":{dtype}".replace("torch.", "") if role in ("value", "bias") else ""
    return "x".join(map(str, sizes)) + suffix


def _is_row(value: Any) -> bool:
    return isinstance(value, tuple | list) and all(isinstance(n, int) for n in value)


def _option(value: Any) -> str:
    if value is None or isinstance(value, bool | str):
        return str(value)
    if isinstance(value, numbers.Integral):
        return str(int(value) if int(value) <= _LARGEST_SETTING else bucket(int(value)))
    if isinstance(value, numbers.Real):
        return f"{float(value):.1g}"
    if _is_row(value):
        return "x".join(map(str, value))
    if not isinstance(value, tuple | list):
        return type(value).__name__
    if not all(map(_is_row, value)):
        return ",".join(map(_option, value))
    # A window for each head: a video schedule has thousands of these, and few mean sizes.
    rows = set(map(_option, value))
    mean = math.ceil(sum(map(math.prod, value)) / len(value))
    return rows.pop() if len(rows) == 1 else f"mean:{bucket(mean)}"


def _words(spec: OpSpec[Any], problem: Problem) -> Iterator[str]:
    yield problem.op
    tensors = {arg.name: arg for arg in spec.tensors}
    for name, value in problem.args._asdict().items():
        arg = tensors.get(name)
        if value is None or name == "scale" or (arg and arg.role == "seed"):
            continue
        if arg and arg.role == "factor":
            yield name
        else:
            yield f"{name}={_tensor(arg.role, value.shape, value.dtype) if arg else _option(value)}"
    yield from sorted(problem.options.difference(problem.args._fields))
    if problem.gradients:
        yield f"gradients={','.join(sorted(problem.gradients))}"
    if problem.deterministic:
        yield "deterministic"


def _layouts(spec: OpSpec[Any], args: Any) -> Iterator[str]:
    """For each tensor that is not in row-major order: its axes by stride, less the expanded."""
    for arg in spec.tensors:
        if isinstance(tensor := getattr(args, arg.name), Tensor) and not tensor.is_contiguous():
            axes = [axis for axis, size in enumerate(tensor.shape) if size > 1]
            order = sorted(filter(tensor.stride, axes), key=tensor.stride, reverse=True)
            if order != axes:
                yield f"{arg.name}={''.join(map(str, order)) or 'constant'}"


def _model(device: Device) -> str:
    # A slice of a card has the card's name, and fewer multiprocessors.
    count = f"{device.multiprocessors} multiprocessors" if device.multiprocessors else ""
    return ", ".join(filter(None, (device.name or device.type, device.architecture, count)))


def contender(verdict: Verdict, catalog: registry.Catalog) -> Contender:
    assert verdict.kernel is not None
    versions = {name: str(installed_version(name)) for name in verdict.kernel.requires}
    versions["torch"] = str(torch.__version__)
    for plugin in catalog.plugins:
        if any(backend.name == verdict.backend for backend in plugin.backends):
            versions["plugin"] = plugin.origin
    return Contender(verdict.direction, verdict.label, tuple(sorted(versions.items())))


def name(problem: Problem) -> tuple[str, str, str]:
    """The device, the problem and the layout of its `Subject`."""
    spec = registry.op_spec(problem.op)
    words, layouts = _words(spec, problem), _layouts(spec, problem.args)
    return _model(problem.device), " ".join(words), " ".join(layouts)
