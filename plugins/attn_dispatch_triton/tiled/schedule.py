"""What an op tells the shared main loops: which tokens a program owns, and which it visits.

A program owns a tile of queries and visits keys. In the pass for the gradients of k and v it is
the other way round, and the schedule is *transposed*.
"""

# mypy: allow-untyped-defs

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Iterable
from typing import Any, NamedTuple

import triton
import triton.language as tl

from attn_dispatch_triton.tiled.tiling import Stage, Tiling
from attn_dispatch_triton.triton_private import source_key


class Rows(NamedTuple):
    """The tokens that one program owns."""

    token: Any  # [rows] token numbers
    exists: Any  # [rows] False where the tile overhangs: nothing is read or written there
    valid: Any  # [rows] False for padded keys too: they are not read, and their gradient is zero
    partial: Any  # -1, or where token 0 goes among the partial results, if programs share the rows


class Visit(NamedTuple):
    """The tokens of one step of a walk."""

    token: Any  # [step] token numbers
    valid: Any  # [step] False where nothing may be read or attended to
    edge: Any  # scalar; while it is False, all are valid and the scores need no mask
    corner: Any  # the same tokens, as coordinates in the op's tensor descriptor
    cursor: Any  # the walk's state for the next step


@dataclasses.dataclass(frozen=True)
class Schedule:
    """An op's device functions and the sizes that they are compiled for: one kernel constant.

    With S for the schedule itself, `geometry` for the op's `hidden` integers and `tables` for its
    two tensors:

    - `own(S, geometry, tables, batch, head, tile)` gives a program's Rows.
    - `start(S, geometry, tables, batch, head, tile)` gives the number of steps in its walk, the
      walk's constants `walk`, and the first cursor.
    - `visit(S, walk, cursor, step)` gives a Visit.
    - `bias(S, walk, step)`, if there is one, gives `[rows, step]` terms in base-2 units. For
      keys they include the mask, as -inf.
    - `mask(S, walk, step, scores)`, if there is one, gives the scores with -inf where a row does
      not see a token, or the token is not valid. There the bias may be anything.
    """

    own: Any
    start: Any
    visit: Any
    rows: int
    step: int
    transposed: bool
    threads: int
    bias: Any = None
    mask: Any = None
    then: Schedule | None = None  # a second walk for the same rows, without tensor descriptors
    shares_rows: bool = False  # whether Rows.partial is ever set
    pools_tiles: bool = False  # whether the op's tiles that walk alike fill programs together

    @property
    def cache_key(self) -> str:
        """Triton files compiled kernels under this, so it must follow the functions' source."""
        return repr([_key_of(field) for field in vars(self).values()])

    def __repr__(self) -> str:
        """What Triton uses if it does not look for `cache_key`."""
        return f"Schedule({hashlib.sha256(self.cache_key.encode()).hexdigest()})"


def _key_of(field: object) -> object:
    return source_key(field) if callable(field) else field


def schedule_for(stage: Stage, tiling: Tiling, **fields: Any) -> Schedule:
    transposed = stage is Stage.KEYS
    return Schedule(
        rows=tiling.rows,
        step=tiling.step,
        transposed=transposed,
        threads=32 * tiling.warps,
        **fields,
    )


def hidden(values: Iterable[int]) -> tuple[int, ...]:
    """Integers for a tuple argument, coded so that no value compiles a kernel of its own.

    Triton specialises every member of a tuple that is 1 or a multiple of 16, whatever
    `do_not_specialize` says. These codes are neither.
    """
    return tuple(2 * value + 3 for value in values)


@triton.jit
def revealed(codes):
    return [(code >> 1) - tl.full((), 1, tl.int32) for code in codes]


def reciprocal_of(divisor: int) -> int:
    """What `divide` multiplies and shifts by, in one integer that always needs 64 bits."""
    shift = (max(divisor, 1) - 1).bit_length()
    return (shift + 1 << 32) + -(-(1 << 31 + shift) // max(divisor, 1))


@triton.jit
def divide(number, divisor, reciprocal):
    """Quotient and remainder for a number that is not negative.

    A true division takes 25 dependent instructions, and a short walk would wait for ten of them.
    """
    product = tl.umulhi(number.to(tl.uint32) << 1, reciprocal.to(tl.uint32))
    quotient = (product >> ((reciprocal >> 32) - 1).to(tl.uint32)).to(tl.int32)
    return quotient, number - quotient * divisor


@triton.jit
def program_place(layout):
    """This program's matrix, batch entry, head and tile, from what `program_layout` gives."""
    tiles, by_tiles, heads, by_heads = revealed(layout)
    matrix, tile = divide(tl.program_id(0), tiles, by_tiles)
    batch, head = divide(matrix, heads, by_heads)
    return matrix, batch, head, tile


def program_layout(tiles: int, heads: int) -> tuple[int, ...]:
    return hidden((tiles, reciprocal_of(tiles), heads, reciprocal_of(heads)))
