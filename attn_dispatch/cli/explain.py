"""`attn-dispatch explain`."""

from typing import Annotated

import torch
import typer

import attn_dispatch
from attn_dispatch._contract import checks
from attn_dispatch._contract.device import KNOWN_DEVICES, Device
from attn_dispatch._contract.tensors import is_quantized
from attn_dispatch._runtime import binding
from attn_dispatch._select import registry
from attn_dispatch.cli import _arguments


def _device(name: str | None) -> Device:
    present = attn_dispatch.devices()
    if name is None:
        return present[0]
    named = {n: d for d in reversed(present) for n in (d.type, f"{d.type}:{d.index}")}
    named = KNOWN_DEVICES | named
    return named[checks.one_of("--device", name.lower(), tuple(named))]


def explain(
    op: _arguments.Op,
    words: _arguments.Words = None,
    dtype: Annotated[str, typer.Option(help="fp16, bf16, fp32 or fp64.")] = "bf16",
    device: Annotated[
        str | None,
        typer.Option(
            help=f"One of this machine's, or {', '.join(KNOWN_DEVICES)}. Default: its best."
        ),
    ] = None,
    backend: Annotated[str | None, typer.Option(help="Allow only these, in order.")] = None,
    train: Annotated[bool, typer.Option("--train", help="Choose a backward too.")] = False,
    deterministic: Annotated[bool, typer.Option("--deterministic", help="In that mode.")] = False,
) -> None:
    """Print every backend's verdict on a call. Exits with 1 if none can serve it."""
    spec = registry.op_spec(op)
    named = binding.bind(spec, (), _arguments.build(spec, words, _arguments.parse_dtype(dtype)))
    for name in spec.names("value", "bias") if train else ():
        if name in named and named[name].is_floating_point() and not is_quantized(named[name]):
            named[name].requires_grad_()
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(deterministic)
    try:
        choice = attn_dispatch.explain(op, **named, backend=backend, device=_device(device))
    finally:
        torch.use_deterministic_algorithms(before)
    typer.echo(choice)
    raise typer.Exit(0 if choice.backend else 1)
