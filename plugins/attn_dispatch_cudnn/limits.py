"""What the backend declines, beyond the limits that a Kernel states as data."""

from collections.abc import Iterator

from attn_dispatch.plugin import Direction, Problem
from attn_dispatch_cudnn import layout
from attn_dispatch_cudnn.architectures import ARCHITECTURES

SMALLEST_BLOCK = 64
MAX_HEADS = 65535  # They lie on a short axis of the grid.
MAX_ELEMENTS = 2**31 - 1
MAX_LIST_PLACES = 2**29  # 2 GiB, and as much again in the backward.
# The softmax fuses the scale into a subtraction, whose rounding overflows at scores near 2**29.
MAX_SCALE = 2.0**16
MIN_SCALE = 2.0**-100  # A smaller one may round to 0 in fp32, and 0 times a hidden score is NaN.


def lengths_name(problem: Problem) -> str:
    """The argument that says which keys are padding."""
    return "kv_block_sizes" if problem.op == "block_sparse" else "text_len"


def _scale_objections(problem: Problem) -> Iterator[str]:
    scale, name = problem.args.scale, problem.device.architecture
    any_scale = ARCHITECTURES[name].any_scale
    if not (MIN_SCALE <= scale <= MAX_SCALE or (any_scale and -MAX_SCALE <= scale <= 0)):
        others = f", or {-MAX_SCALE:g} to 0" if any_scale else ""
        yield f"`scale` is {scale:g}; on {name} it takes {MIN_SCALE:.1g} to {MAX_SCALE:g}{others}"


def _size_objections(problem: Problem, blocks: layout.Layout) -> Iterator[str]:
    q, k = problem.args.q, problem.args.k
    heads = q.shape[0] * q.shape[1]
    if heads > MAX_HEADS:
        yield f"the batch has {heads} heads in all; it takes at most {MAX_HEADS}"
    most_blocks = max(heads * blocks.query_blocks, k.shape[0] * k.shape[1] * blocks.key_blocks)
    if (elements := most_blocks * blocks.block * problem.head_size) > MAX_ELEMENTS:
        yield f"a tensor in whole blocks has {elements} elements; it takes at most {MAX_ELEMENTS}"
    if (places := heads * blocks.query_blocks * blocks.capacity) > MAX_LIST_PLACES:
        yield f"its lists of blocks would have {places} places; it takes at most {MAX_LIST_PLACES}"


def objections(problem: Problem, direction: Direction) -> Iterator[str]:
    yield from _scale_objections(problem)
    name, option = problem.device.architecture, lengths_name(problem)
    architecture, lengths = ARCHITECTURES[name], getattr(problem.args, option)
    if lengths is not None and len(lengths) > 1 and not architecture.sizes_by_entry:
        yield f"`{option}` has {len(lengths)} entries; on {name} the batch shares one"
    tokens = layout.tokens_that_choose_alike(problem.args)
    unit = "`block_size` is" if problem.op == "block_sparse" else "a tile holds"
    if tokens % SMALLEST_BLOCK:
        yield f"{unit} {tokens} tokens; it takes multiples of {SMALLEST_BLOCK}"
    elif (blocks := layout.best(problem, direction)) is None:
        formats = ", or ".join(map(str, architecture.formats[direction]))
        given = f"{unit} {tokens} tokens, in {problem.dtype} at head size {problem.head_size}"
        yield f"{given}; on {name} it takes {formats}"
    else:
        yield from _size_objections(problem, blocks)
