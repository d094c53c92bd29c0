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
    def __init__(self, serial: int = -1) -> None:
        self.serial = serial
        self._text: tuple[Tensor, Tensor] | None = None
        self._backends: dict[Hashable, Backends] = {}
        self._asked = False

    def for_call(self, serial: int) -> "CallMemo":
        memo = CallMemo(serial)
        memo._backends = self._backends if len(self._backends) < _MOST_KEPT else {}
        return memo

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

    def text_len(self, mask: Any, tokens: Tokens, may_pad: bool) -> Tensor | None:
        """How many text tokens the mask lets through: `[B]`, on its device."""
        if mask is None:
            return None
        fits = isinstance(mask, Tensor) and mask.shape[1:] == (1, 1, tokens.total)
        if not (may_pad and fits and mask.dtype == torch.bool):
            raise _refusal(mask)
        if self._text is None or not mask.is_set_to(self._text[0]):
            lengths = mask.sum(-1, dtype=torch.int32).flatten()
            text_len = lengths - (tokens.total - tokens.text)
            if not (mask.is_cuda and torch.cuda.is_current_stream_capturing()):
                has_hole = (mask[..., 1:] > mask[..., :-1]).any()
                if has_hole | (text_len < 0).any():
                    raise _refusal(mask)
            self._text = mask, text_len
        return self._text[1]


def _refusal(mask: Any) -> InvalidInputError:
    form = f"{mask.dtype} {list(mask.shape)}" if isinstance(mask, Tensor) else type(mask).__name__
    return InvalidInputError(
        f"self-attention got an `attention_mask` ({form}) that sparse attention cannot honour. It "
        "takes only a boolean [B,1,1,S] that hides the end of text that follows the video."
    )
