"""`attn-dispatch tune`."""

from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from torch import Tensor

import attn_dispatch
from attn_dispatch._contract import checks
from attn_dispatch._contract.spec import OpSpec
from attn_dispatch._contract.tensors import is_quantized
from attn_dispatch._runtime import binding, indices
from attn_dispatch._runtime.arguments import kernel_args
from attn_dispatch._runtime.validation import describe_call
from attn_dispatch._select import registry
from attn_dispatch._select.choice import Choice, Verdict
from attn_dispatch.cli import _arguments
from attn_dispatch.cli._output import print_table

_NOT_TIMED_AGAIN = (
    "These times are those of an earlier entry, which serves lighter data too. The kernels were "
    "not timed again: for that, name a new file and leave ATTN_DISPATCH_TUNING unset."
)


def _device(name: str | None) -> torch.device:
    present = attn_dispatch.devices()
    named = {n: d for d in reversed(present) for n in (d.type, f"{d.type}:{d.index}")}
    record = named[checks.one_of("--device", name.lower(), tuple(named))] if name else present[0]
    return torch.device("cpu") if record.type == "cpu" else torch.device(record.type, record.index)


def _made_up_indices(name: str, named: dict[str, Any], source: torch.Generator) -> Tensor:
    shape = named[name].shape
    if name == "page_table":
        pages = torch.randperm(max(shape.numel(), len(named["k"])), generator=source)
        return (pages[: shape.numel()] % max(len(named["k"]), 1)).int().view(shape)
    if name == "kv_block_sizes":
        return torch.full(shape, named.get("block_size", 64), dtype=torch.int32)
    raise checks.wrong(name, "is given as a shape", "its values, such as [9,70], or @FILE")


def _made_up_mask(like: Tensor, density: float, device: torch.device) -> Tensor:
    """Each row keeps the same number of entries, at random places."""
    source = torch.Generator(device).manual_seed(0)
    scores = torch.rand(like.shape, generator=source, device=device)
    kept = max(1, round(density * like.shape[-1])) if like.numel() else 0
    chosen = scores.topk(kept).indices
    return torch.zeros_like(scores, dtype=torch.bool).scatter_(-1, chosen, True)


def _with_data(
    spec: OpSpec[Any], named: dict[str, Any], device: torch.device, density: float
) -> dict[str, Any]:
    """The arguments on `device`, with seeded values in those that were given as shapes."""
    filled, source = dict(named), torch.Generator(device).manual_seed(0)
    for arg in spec.tensors:
        value = named.get(arg.name)
        if not isinstance(value, Tensor) or not value.ndim:
            continue
        if any(value.stride()):  # It has data of its own.
            continue
        if arg.role == "index":
            filled[arg.name] = _made_up_indices(arg.name, named, torch.Generator().manual_seed(0))
        elif arg.role == "mask":
            filled[arg.name] = _made_up_mask(value, density, device)
        else:
            dtype = torch.float16 if is_quantized(value) else value.dtype
            values = torch.randn(value.shape, generator=source, device=device, dtype=dtype)
            filled[arg.name] = values.to(value.dtype)
    for name in spec.names("value", "bias", "mask", "factor"):
        if isinstance(filled.get(name), Tensor):
            filled[name] = filled[name].to(device)
    kernel_args(spec.name, filled)  # Lengths are validated only while they are on the host.
    for name in spec.names("index"):
        if (value := filled.get(name)) is not None:
            tensor = value if isinstance(value, Tensor) else indices.from_literal(name, value)
            filled[name] = tensor.to(device)
    return filled


def _row(choice: Choice, verdict: Verdict) -> list[str]:
    assert verdict.timing is not None
    timing, chosen = verdict.timing, verdict is choice.forward or verdict is choice.backward
    times = (timing.ms, timing.noise_ms, timing.device_ms, timing.host_ms)
    notes = ["chosen" if chosen else "", str(timing) if verdict.ms is None else ""]
    figures = ["" if verdict.ms is None else f"{ms:.4g}" for ms in times]
    return [verdict.direction, verdict.label, *figures, "; ".join(filter(None, notes))]


def tune(
    op: _arguments.Op,
    words: _arguments.Words = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="Merge into this file. Default: write nothing."),
    ] = None,
    dtype: Annotated[str, typer.Option(help="fp16, bf16, fp32 or fp64.")] = "bf16",
    device: Annotated[
        str | None, typer.Option(help="One of this machine's. Default: its best.")
    ] = None,
    backend: Annotated[str | None, typer.Option(help="Allow only these, in order.")] = None,
    train: Annotated[bool, typer.Option("--train", help="Time the backward too.")] = False,
    deterministic: Annotated[bool, typer.Option("--deterministic", help="In that mode.")] = False,
    density: Annotated[
        float, typer.Option(help="The share of True in a mask that is not read from a file.")
    ] = 0.25,
    host_time: Annotated[
        bool, typer.Option(help="Count the host's time for a launch. Not for CUDA graphs.")
    ] = True,
) -> None:
    """Time every eligible kernel on random data of these shapes. Exits with 1 without a time."""
    if not 0 < density <= 1:
        raise checks.wrong("--density", f"is {density}", "more than 0, and at most 1")
    spec, place = registry.op_spec(op), _device(device)
    named = binding.bind(spec, (), _arguments.build(spec, words, _arguments.parse_dtype(dtype)))
    describe_call(binding.Call(spec, named))  # Before any memory is taken.
    named = _with_data(spec, named, place, density)
    for name in spec.names("value", "bias") if train else ():
        if name in named and not is_quantized(named[name]):
            named[name].requires_grad_()
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(deterministic)
    try:
        with attn_dispatch.tune(output, host_time=host_time):
            known = attn_dispatch.explain(op, **named, backend=backend).tuning
            attn_dispatch.call(op, **named, backend=backend)
        choice = attn_dispatch.explain(op, **named, backend=backend)
    finally:
        torch.use_deterministic_algorithms(before)
    header = ("Direction", "Kernel", "ms", "Noise", "Device", "Host", "")
    print_table(choice.summary, header, [_row(choice, v) for v in choice.verdicts if v.timing])
    if known and known.entry and choice.tuning and choice.tuning.entry == known.entry:
        typer.echo(_NOT_TIMED_AGAIN, err=True)
    raise typer.Exit(0 if any(verdict.ms is not None for verdict in choice.verdicts) else 1)
