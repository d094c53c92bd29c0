"""``python -m attn_dispatch.bench`` is ``attn-dispatch bench``."""

import typer

from attn_dispatch.cli.bench import bench

if __name__ == "__main__":
    typer.run(bench)
