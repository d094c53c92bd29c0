"""Casts a call's value tensors as autocast casts those of SDPA."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from attn_dispatch._runtime.torch_private import constant_to_dynamo

_CASTABLE = (torch.float16, torch.bfloat16, torch.float32)


@constant_to_dynamo
def _has_autocast(device_type: str) -> bool:
    return torch.amp.is_autocast_available(device_type)


def target_dtype(tensor: object) -> torch.dtype | None:
    """What autocast casts to on the tensor's device, if it is on."""
    if not isinstance(tensor, Tensor) or not _has_autocast(tensor.device.type):
        return None
    on = torch.is_autocast_enabled(tensor.device.type)
    return torch.get_autocast_dtype(tensor.device.type) if on else None


def cast(values: Sequence[str], named: Mapping[str, Any]) -> dict[str, Any]:
    """`named`, with the tensors called `values` cast."""
    result = dict(named)
    dtype = target_dtype(named.get(values[0]))
    for name in values:
        tensor = named.get(name)
        if dtype is not None and isinstance(tensor, Tensor) and tensor.dtype in _CASTABLE:
            result[name] = tensor.to(dtype)
    return result
