"""Where calls on DTensors leave this layer. The package's `__init__` says where they go."""

import sys
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

from attn_dispatch._runtime.memory import PLAIN_TYPES

call: Callable[..., Any]
"""Takes the op, its arguments, its keyword arguments and `backend`."""


def any_dtensor(values: Iterable[Any]) -> bool:
    subclassed = [v for v in values if isinstance(v, Tensor) and type(v) not in PLAIN_TYPES]
    module = sys.modules.get("torch.distributed.tensor") if subclassed else None
    return module is not None and any(isinstance(t, module.DTensor) for t in subclassed)
