"""Lengths and page numbers: from what a caller may give to what a kernel takes."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from attn_dispatch._contract import checks
from attn_dispatch._contract.errors import InvalidInputError
from attn_dispatch._contract.spec import OpSpec
from attn_dispatch._contract.tensors import capturing, device_constant, to_device
from attn_dispatch._runtime.memory import holds_its_values
from attn_dispatch._select import override

KERNEL_DTYPES = (torch.int64, torch.int32)
DTYPES = (*KERNEL_DTYPES, torch.int16, torch.int8, torch.uint8)


def from_literal(name: str, value: Any) -> Tensor:
    try:
        if checks.made_of(value, checks.is_integer):
            return torch.tensor(value, dtype=torch.int64, device="cpu")
    except (ValueError, TypeError, RuntimeError, OverflowError):
        pass
    expected = "an integer tensor, an int or a rectangular list of ints"
    raise checks.wrong(name, f"is {checks.shown(value)}", expected)


def needs_copy(value: object, device: torch.device) -> bool:
    """Whether a kernel gets a copy of this index argument, and not the caller's tensor."""
    return (
        not isinstance(value, Tensor) or value.device != device or value.dtype not in KERNEL_DTYPES
    )


def widened(indices: Tensor) -> Tensor:
    return indices if indices.dtype in KERNEL_DTYPES else indices.int()


def for_kernel(op: str, name: str, indices: Tensor, literal: bool, device: torch.device) -> Tensor:
    if literal:
        values = indices.flatten().tolist()
        for value in values:
            if not -checks.LARGEST_INTEGER - 1 <= value <= checks.LARGEST_INTEGER:
                raise InvalidInputError(f"{op}: `{name}` holds {value}; expected 32-bit integers.")
        return device_constant(values, device).view(indices.shape)
    if indices.device == device:
        return widened(indices)
    _refuse_capture(op, name, device)
    return widened(to_device(indices.contiguous(), device))


def for_host(op: str, name: str, indices: Tensor, literal: bool, device: torch.device) -> Tensor:
    """As `for_kernel`, for an argument that `stays_on_host`."""
    if literal or indices.device == device:
        return widened(indices)
    _refuse_capture(op, name, device)
    return widened(indices.clone())  # The backward must not see a later change.


def _refuse_capture(op: str, name: str, device: torch.device) -> None:
    if capturing(device):
        raise InvalidInputError(
            f"{op}: `{name}` is a CPU tensor, whose changes a CUDA graph would not see. Move it to "
            f"{device} and update it there in place, or pass a list to freeze its values."
        )


def check_values(spec: OpSpec[Any], args: Any, device: torch.device) -> None:
    """Validate the indices that are on the host, and on request those on the device."""
    if spec.check_values is None:
        return
    also_device = override.checks_device_values() and device.type != "meta"
    readable: Mapping[str, Tensor] = {
        name: tensor
        for name in spec.names("index")
        if (tensor := getattr(args, name)) is not None
        and (tensor.is_cpu or also_device)
        and holds_its_values(tensor)
    }
    if capturing(device) and not all(tensor.is_cpu for tensor in readable.values()):
        raise RuntimeError(
            f"{spec.name}: ATTN_DISPATCH_CHECK reads lengths back from the GPU, which a CUDA graph "
            "cannot record. Unset it, or run this call outside the capture."
        )
    if readable:
        try:
            on_host = {name: tensor.cpu() for name, tensor in readable.items()}
            spec.check_values(args._replace(**on_host), on_host.keys())
        except InvalidInputError as error:
            raise InvalidInputError(f"{spec.name}: {error}") from None
