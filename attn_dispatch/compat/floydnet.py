"""`floydnet.pivotal_attention` on the `floyd` op."""

import importlib
import math
import sys
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor

import attn_dispatch as ad

__all__ = ["Patch", "padded_pivotal_attention", "patch", "pivotal_attention"]

_NAME = "pivotal_attention"
# FloydNet gives a dropped pivot the score `-inf`, a finite number. From here on its weight is 0.
_LEAST_INF = 1e4
# Added to a number whose neighbours lie this far apart, ordinary scores are rounded away.
_SWAMPING_SPACING = 32


def pivotal_attention(
    q_ik: Tensor,
    k_ij: Tensor,
    k_jk: Tensor,
    v_ij: Tensor,
    v_jk: Tensor,
    attn_mask: Tensor | None = None,
    dropout: float = 0.0,
    scale: float | None = None,
    inf: float = 1e9,
    softmax_cap: float = -1,
) -> Tensor:
    """FloydNet's pivotal attention. Both keys come before both values, unlike in `ad.floyd`.

    Args:
        attn_mask: Boolean with True = drop, or added to the scores; broadcasts to `[B,H,I,K,J]`.
            A fully masked row gives the mean of its values, and no gradient to queries and keys.
        dropout: The share of weights to drop.
        scale: None means `1 / sqrt(2 * D)`.
        inf: Minus the score of a dropped pivot; at least 1e4.
        softmax_cap: If positive, scores become `softmax_cap * tanh(s / softmax_cap)`.
    """
    tensors = q_ik, k_ij, v_ij, k_jk, v_jk
    return _attend(tensors, attn_mask, dropout, scale, inf, softmax_cap, skip_padding=False)


def padded_pivotal_attention(
    q_ik: Tensor,
    k_ij: Tensor,
    k_jk: Tensor,
    v_ij: Tensor,
    v_jk: Tensor,
    attn_mask: Tensor | None = None,
    dropout: float = 0.0,
    scale: float | None = None,
    inf: float = 1e9,
    softmax_cap: float = -1,
) -> Tensor:
    """`pivotal_attention` for batches of graphs that are padded at their ends.

    The nodes after the last pivot that a boolean `attn_mask` leaves to a graph are its padding.
    They are skipped: a pair with one of them gets 0. The other pairs are not affected, except that
    a fully masked one gives the mean over its graph's own pivots.
    """
    tensors = q_ik, k_ij, v_ij, k_jk, v_jk
    return _attend(tensors, attn_mask, dropout, scale, inf, softmax_cap, skip_padding=True)


class Patch:
    """Undoes `patch`, on `remove()` or at the end of a `with` block."""

    def remove(self) -> None:
        """Undo the patch. Several may be removed in any order."""
        _patches.pop(self, None)
        _install_latest()

    def __enter__(self) -> "Patch":
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


# The patches in force, oldest first, and what each module held before any of them.
_patches: dict[Patch, Callable[..., Tensor]] = {}
_originals: dict[ModuleType, object] = {}


def patch(*, skip_padding: bool = False) -> Patch:
    """Put ours in place of `pivotal_attention`, in `floydnet` and in modules that imported it.

    `skip_padding` chooses `padded_pivotal_attention`. Of several patches, the latest holds.
    """
    home = vars(importlib.import_module("floydnet.functional"))
    for name, module in list(sys.modules.items()):
        held = _namespace(module).get(_NAME) if issubclass(type(module), ModuleType) else None
        # A wrapper may copy the name and module of FloydNet's function, but not its globals.
        theirs = type(held) is FunctionType and held.__globals__ is home and held.__name__ == _NAME
        if theirs or (held is not None and name.partition(".")[0] == "floydnet"):
            _originals.setdefault(module, held)
    handle = Patch()
    _patches[handle] = padded_pivotal_attention if skip_padding else pivotal_attention
    _install_latest()
    return handle


def _namespace(module: ModuleType) -> dict[str, Any]:
    """Unlike `vars`, it does not make a lazy module load."""
    namespace: dict[str, Any] = object.__getattribute__(module, "__dict__")
    return namespace


def _install_latest() -> None:
    for module, original in _originals.items():
        _namespace(module)[_NAME] = next(reversed(_patches.values()), original)
    if not _patches:
        _originals.clear()


def _attend(
    tensors: tuple[Tensor, ...],
    attn_mask: Tensor | None,
    dropout: float,
    scale: float | None,
    inf: float,
    softmax_cap: float,
    *,
    skip_padding: bool,
) -> Tensor:
    q_ik, k_ij, v_ij, k_jk, v_jk = tensors
    if q_ik.ndim != 5 or k_ij.ndim != 5:
        raise ad.InvalidInputError(
            f"`q_ik` and `k_ij` have shapes {list(q_ik.shape)} and {list(k_ij.shape)}; "
            "expected [B,H,I,K,D] and [B,H,I,J,D]."
        )
    keep = bias = lengths = None
    if attn_mask is not None:
        _check_mask(attn_mask, [*q_ik.shape[:4], k_ij.shape[3]])
        if attn_mask.dtype == torch.bool:
            keep, uniform = _kept_pivots(attn_mask, inf)
            lengths = _node_counts(attn_mask, q_ik, k_ij.shape[3]) if skip_padding else None
        else:
            bias, uniform = _centred_bias(attn_mask, q_ik.dtype)
        # A zero query weighs all pivots alike, under dropout and the cap too.
        q_ik = torch.where(uniform, q_ik.new_zeros(()), q_ik)
    out: Tensor = ad.floyd(
        q_ik,
        k_ij,
        v_ij,
        k_jk,
        v_jk,
        mask=keep,
        bias=bias,
        lengths=lengths,
        softcap=None if softmax_cap <= 0 else softmax_cap,
        dropout_p=dropout,
        scale=1 / math.sqrt(2 * max(q_ik.shape[4], 1)) if scale is None else scale,
    )
    return out


def _check_mask(mask: Tensor, scores: list[int]) -> None:
    pairs = zip(reversed(mask.shape), reversed(scores), strict=False)
    if mask.ndim > len(scores) or any(size != 1 and size != full for size, full in pairs):
        raise ad.InvalidInputError(
            f"`attn_mask` has shape {list(mask.shape)}; expected one that broadcasts to "
            f"[B,H,I,K,J] = {scores}. The pivot axis J comes last."
        )


def _kept_pivots(dropped: Tensor, inf: float) -> tuple[Tensor, Tensor]:
    """Our mask, with the fully masked rows opened again, and which rows those are."""
    if not inf >= _LEAST_INF:
        raise ad.InvalidInputError(
            f"`inf` is {inf}; expected at least {_LEAST_INF:g}, because dropped pivots get no "
            "weight here. For a soft penalty, pass a float `attn_mask`."
        )
    fully_masked = dropped.all(-1, keepdim=True)
    return dropped == fully_masked, fully_masked


def _node_counts(dropped: Tensor, q_ik: Tensor, pivots: int) -> Tensor | None:
    """Each graph's last pivot that some pair sees, counted from 1. Nothing synchronises."""
    if q_ik.shape[2] != pivots or q_ik.shape[3] != pivots:
        raise ad.InvalidInputError(
            f"`q_ik` has shape {list(q_ik.shape)}, with {pivots} pivots; expected I = K = J, since "
            "padding is found among the pivots. Use `pivotal_attention`."
        )
    if not pivots:
        return None
    unseen = dropped[(None,) * (5 - dropped.ndim)].all((1, 2, 3))
    numbers = torch.arange(1, pivots + 1, dtype=torch.int32, device=dropped.device)
    return torch.where(unseen, 0, numbers).amax(-1).expand(len(q_ik))


def _centred_bias(mask: Tensor, score_dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The mask less each row's peak, and the rows in which FloydNet's sum loses the scores.

    The shift leaves the softmax as it is. Without it, the LSE of a row at -1e9 would have no
    digits left for the row's sum, and the backward would be wrong by a factor of J.
    """
    precision = torch.finfo(torch.promote_types(mask.dtype, score_dtype))
    bias = mask.to(torch.promote_types(mask.dtype, torch.float32))
    if bias.numel() == 0:
        return bias, bias.new_zeros((), dtype=torch.bool)
    peak = bias.detach().amax(-1, keepdim=True).clamp(min=torch.finfo(bias.dtype).min)
    return bias - peak, peak <= -_SWAMPING_SPACING / precision.eps
