"""`attn-dispatch show`."""

import math
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from attn_dispatch._contract.errors import InvalidInputError
from attn_dispatch._contract.files import replacing
from attn_dispatch._runtime.arguments import kernel_args
from attn_dispatch._select import registry
from attn_dispatch.cli import _arguments
from attn_dispatch.cli._output import check_picture

_MOST_TOKENS = 2**24
_MOST_OVER_HEADS = 2**28


def _check_drawable(args: Any) -> None:
    """Each row of the picture is worked out key by key, for the whole batch and all heads."""
    tokens = max(math.prod(t.shape[2:-1]) for t in args[:3] if isinstance(t, torch.Tensor))
    tokens = max(tokens, getattr(args, "capacity", 0))
    if tokens > _MOST_TOKENS:
        raise InvalidInputError(f"there are {tokens} tokens; at most {_MOST_TOKENS} can be drawn")
    if tokens * math.prod(args[0].shape[:2]) > _MOST_OVER_HEADS:
        raise InvalidInputError(
            f"the batch and heads hold over {_MOST_OVER_HEADS} tokens; draw a smaller batch"
        )


def _show_schedule(path: str, output: Path, head: int | None) -> None:
    from attn_dispatch.compat.diffusers import Schedule

    check_picture("--output", output)
    schedule = Schedule.load(path)
    if head is not None and head >= (heads := len(schedule.windows[0][0])):
        raise InvalidInputError(f"--head is {head}; expected less than {heads}")

    from attn_dispatch.cli._schedule_picture import draw

    with replacing(output) as draft:
        draw(schedule, head).savefig(draft, dpi=110)
    typer.echo(f"{schedule.report()}\nwrote {output}")


def show(
    op: Annotated[
        str, typer.Argument(metavar="OP", help="The op's name, or a schedule's .json file.")
    ],
    output: Annotated[Path, typer.Option("--output", "-o", help="A .png, .svg or .pdf file.")],
    words: _arguments.Words = None,
    batch: Annotated[int, typer.Option(min=0, help="The row of the batch to draw.")] = 0,
    head: Annotated[
        int | None,
        typer.Option(min=0, help="The head to draw. Default: the first; of a schedule, the mean."),
    ] = None,
    query: Annotated[
        int | None, typer.Option(min=0, help="The query to follow. Default: a central one.")
    ] = None,
) -> None:
    """Draw who attends to whom, to check a window or a block mask before training on it.

    Given a diffusers schedule, draw its density and recall by step and layer.
    """
    if op.lower().endswith(".json") or (not op.isidentifier() and Path(op).is_file()):
        if words or batch or query is not None:
            raise InvalidInputError("a schedule takes no NAME=VALUE, --batch or --query")
        return _show_schedule(op, output, head)
    head = head or 0
    spec = registry.op_spec(op)
    if spec.visible is None:
        raise InvalidInputError(f"{op} has no picture: its OpSpec gives no `visible`")
    check_picture("--output", output)
    args = kernel_args(op, _arguments.build(spec, words, torch.float32))
    _check_drawable(args)
    shape = args[0].shape
    limits = {"--batch": shape[0], "--head": shape[1], "--query": math.prod(shape[2:-1])}
    for (option, count), value in zip(limits.items(), (batch, head, query or 0), strict=True):
        if value >= count:
            raise InvalidInputError(f"{option} is {value}; expected less than {count}")

    from attn_dispatch.cli._picture import draw

    def sees(rows: torch.Tensor) -> torch.Tensor:
        assert spec.visible is not None
        return spec.visible(args, rows).expand(*shape[:2], len(rows), -1)[batch, head]

    if not sees(torch.tensor([0])).numel():
        raise InvalidInputError("there are no keys to draw")
    with replacing(output) as draft:
        draw(op, args, sees, query).savefig(draft, dpi=110)
    typer.echo(f"wrote {output}")
