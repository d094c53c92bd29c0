"""What the layers of one call work out once for all."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from attn_dispatch import InvalidInputError
from attn_dispatch.compat.diffusers._tokens import Tokens

Backends = tuple[str | None, str | None]
"""Of the forward and the backward."""

_MOST_KEPT = 2**14


class CallMemo:
    """It follows the latest call."""

    def __init__(self) -> None:
        self._backends: dict[Hashable, Backends] = {}
        self.begin(-1)

    def begin(self, serial: int) -> None:
        self._serial, self._asked = serial, False
        self._layers: set[int] = set()
        self._checked: Tensor | None = None
        if len(self._backends) > _MOST_KEPT:
            self._backends.clear()

    def is_repeat(self, serial: int, layer: int) -> bool:
        """Whether the layer has run in that call before, as when a checkpoint recomputes it."""
        if serial != self._serial or layer in self._layers:
            return True
        self._layers.add(layer)
        return False

    def backends(self, problem: Hashable, explain: Callable[[], Any]) -> Backends:
        """Earlier answers stand while the first of each call does, as `use_backend` would not."""
        known = self._backends.get(problem)
        if known is None or not self._asked:
            choice = explain()
            found = choice.backend, choice.backward_backend
            if known is not None and known != found:
                self._backends.clear()
            self._asked |= known is not None
            self._backends[problem] = known = found
        return known

    def check_padding(self, mask: Tensor, text_len: Tensor) -> None:
        """That the mask hides only the end of the text. It waits for the GPU once in a call."""
        if self._checked is not None and self._checked.data_ptr() == mask.data_ptr():
            return
        capturing = mask.is_cuda and torch.cuda.is_current_stream_capturing()
        if not capturing and (mask[..., 1:] > mask[..., :-1]).any() | (text_len < 0).any():
            raise _refusal(mask)
        self._checked = mask


def text_len_of(mask: Any, tokens: Tokens, may_pad: bool) -> Tensor:
    """How many text tokens the mask lets through: `[B]`, on its device."""
    fits = isinstance(mask, Tensor) and mask.shape[1:] == (1, 1, tokens.total)
    if not (may_pad and fits and mask.dtype == torch.bool):
        raise _refusal(mask)
    lengths: Tensor = mask.sum((1, 2, 3), dtype=torch.int32)
    return lengths - (tokens.total - tokens.text)


def _refusal(mask: Any) -> InvalidInputError:
    form = f"{mask.dtype} {list(mask.shape)}" if isinstance(mask, Tensor) else type(mask).__name__
    return InvalidInputError(
        f"self-attention got an `attention_mask` ({form}) that sparse attention cannot honour. It "
        "takes only a boolean [B,1,1,S] that hides the end of text that follows the video."
    )
