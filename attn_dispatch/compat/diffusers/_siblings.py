"""Finds the other transformer of a pipeline, such as Wan 2.2's, when only one was passed.

A model does not know its pipeline, but the pipeline is among its callers.
"""

import inspect
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn

from attn_dispatch.compat.diffusers._models import COMPONENTS, patch_of


class Seat(NamedTuple):
    """A transformer's place in its pipeline."""

    component: str = ""
    """Its name, if there are two."""
    left_out: str = ""
    """The other's name, if that is stock."""


def _calling_pipelines() -> Iterator[Any]:
    from diffusers import ConfigMixin

    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if COMPONENTS[1] in frame.f_code.co_names:
            yield from [v for v in frame.f_locals.values() if issubclass(type(v), ConfigMixin)]


def seat_of(model: nn.Module) -> Seat | None:
    """None if no pipeline that may have two transformers is calling."""
    for pipeline in _calling_pipelines():
        parts = {name: vars(pipeline).get(name) for name in COMPONENTS}
        inside = {
            n: set(part.modules()) for n, part in parts.items() if isinstance(part, nn.Module)
        }
        own = [name for name in inside if model in inside[name]]
        others = [name for name in inside if name not in own]
        if own and others:
            return Seat(own[0], "" if any(map(patch_of, inside[others[0]])) else others[0])
        if own:
            return Seat()
    return None
