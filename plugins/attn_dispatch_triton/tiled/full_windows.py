"""A sliding_tile head whose window covers the canvas is plain attention, and needs no tiles."""

from __future__ import annotations

from attn_dispatch.plugin import Problem, SlidingTileArgs

WIDEST_SPAN = 128
# From this length on, rounding up to the widest tiling wastes less than that tiling gains.
LONG_RUN = 32 * WIDEST_SPAN
# As many scores as a card computes while the host prepares a launch.
LAUNCH_SCORES = 1 << 26
# What a program costs that starts only to find that its head belongs to the other launch.
IDLE_PROGRAM_SCORES = 2 * WIDEST_SPAN**2


def as_one_tile(args: SlidingTileArgs) -> SlidingTileArgs:
    """The same tokens as one run, which takes in the text unless some of that may be padding."""
    run = (1, 1, args.q.shape[2] if args.text_len is None else args.video_tokens)
    return args._replace(canvas=run, tile=run, order="tile", window=((1, 1, 1),) * len(args.window))


def _second_launch_scores(problem: Problem) -> int:
    batch, heads, length, _ = problem.args.q.shape
    idle = batch * heads * length // WIDEST_SPAN * IDLE_PROGRAM_SCORES
    # On average half of the card waits while the last long programs finish.
    tail = problem.device.multiprocessors // 2 * WIDEST_SPAN * length
    return int(LAUNCH_SCORES + idle + tail)


def plain_heads(problem: Problem, together: int, padding: int) -> list[bool]:
    """Which heads run as one tile. Each `together` neighbours go the same way.

    `padding` is how many slots without a token a walk over the whole canvas visits. Beside sparse
    heads the plain ones take a launch of their own, which that must pay for.
    """
    args: SlidingTileArgs = problem.args
    full = [window == args.tile_counts for window in args.window]
    firsts = (head - head % together for head in range(len(full)))
    plain = [all(full[first : first + together]) for first in firsts]
    saved = sum(plain) * args.q.shape[0] * args.q.shape[2] * padding
    return plain if all(plain) or saved > _second_launch_scores(problem) else [False] * len(plain)
