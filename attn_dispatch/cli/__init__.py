"""The `attn-dispatch` command."""

import sys
from collections.abc import Sequence

import typer

from attn_dispatch._contract.errors import InvalidInputError, NoBackendError
from attn_dispatch.cli._arguments import possible_sizes


def _app() -> typer.Typer:
    from attn_dispatch.cli import bench, check, demo, explain, info, show, tune

    app = typer.Typer(
        help="Structured attention on the best kernel that the machine has.",
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    for command in (
        info.info,
        explain.explain,
        tune.tune,
        check.check,
        bench.bench,
        show.show,
        demo.demo,
    ):
        app.command()(command)
    return app


def main(arguments: Sequence[str] | None = None) -> None:
    words = list(sys.argv[1:] if arguments is None else arguments) or ["--help"]
    try:
        with possible_sizes():
            sys.exit(_app()(words, prog_name="attn-dispatch", standalone_mode=False))
    except (InvalidInputError, NoBackendError, OSError) as error:
        message = str(error)
    except Exception as error:
        # Usage errors: their class lives in click or in typer, depending on typer's version.
        if not hasattr(error, "format_message"):
            raise
        message = f"{error.format_message()} See --help."
    typer.echo(f"error: {' '.join(message.split())}", err=True)
    sys.exit(2)
