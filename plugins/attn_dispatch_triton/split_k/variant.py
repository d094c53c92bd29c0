"""What the first kernel is compiled for. Nothing here imports Triton."""

from __future__ import annotations

from typing import NamedTuple


class Variant(NamedTuple):
    """Its compile-time constants. Dtypes, and which arguments are None, make variants too.

    BLOCK_M to BLOCK_V, GRAIN and PAIRED are those of a `Tiling`.
    """

    HEAD_SIZE: int
    VALUE_SIZE: int
    PAGE_SIZE: int
    BLOCK_M: int
    BLOCK_N: int
    GRAIN: int
    BLOCK_D: int
    REST_D: int
    BLOCK_V: int
    Q_ALIGN: int
    K_ALIGN: int
    V_ALIGN: int
    OUT_ALIGN: int
    BIAS_ALIGN: int
    PRECISION: str
    BALANCED: bool
    OVERLAP: bool
    """The merge is put on the chip while the parts are still being computed."""
    FROM_FIRST_KEY: bool
    """There are neither starts nor a window."""
    MASK_EDGES_ONLY: bool
    """Key tiles that every row sees go unmasked. The branch pays only with many rows."""
    BIASED: bool
    FP8: bool
    PAIRED: bool
    VALUES_IN_KEYS: bool
    """`v` is a view of the first BLOCK_D channels of `k`, as in MLA, and is not read again."""
