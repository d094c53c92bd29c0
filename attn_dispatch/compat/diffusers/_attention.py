"""One layer's attention in one call of the model."""

import contextlib
from typing import Any, NamedTuple

import torch
from torch import Tensor

import attn_dispatch as ad
from attn_dispatch.compat._chosen_blocks import block_tokens, chosen_block_attention
from attn_dispatch.compat.diffusers._memo import Backends, CallMemo, text_len_of
from attn_dispatch.compat.diffusers._models import MODELS
from attn_dispatch.compat.diffusers._patterns import Blocks
from attn_dispatch.compat.diffusers._settings import LayerCounts, Settings
from attn_dispatch.compat.diffusers._ticket import Call
from attn_dispatch.compat.diffusers._tokens import order_of
from attn_dispatch.compat.diffusers._windows import Windows, density, spelt, tile_counts
from attn_dispatch.compat.diffusers.diffusers_private import Ulysses
from attn_dispatch.plugin import accumulation_dtype


class Place(NamedTuple):
    model: str
    layer: int
    heads: int
    """Of the whole model, of which a rank may have some."""
    ulysses: Ulysses
    dense_backend: Any
    counts: LayerCounts


class Attention:
    """Tensors are `[B,H,S,D]`."""

    def __init__(
        self,
        settings: Settings,
        call: Call,
        place: Place,
        memo: CallMemo,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor | None,
        scale: float | None,
    ) -> None:
        tokens, text = call.tokens, MODELS[place.model].text
        if not q.shape[2] == k.shape[2] == tokens.total:
            raise ad.InvalidInputError(
                f"{place.counts.name} has {q.shape[2]} queries and {k.shape[2]} keys; expected "
                f"{tokens.total} tokens: the canvas of {spelt(tokens.canvas)}, {tokens.text} of "
                f"text and {tokens.before + tokens.after} of conditioning images."
            )
        self.settings, self.call, self.place, self.memo = settings, call, place, memo
        self.qkv, self.mask = (q, k, v), mask
        # A repeat is neither checked nor counted: selective checkpoints allow it no extra op.
        self.is_repeat = memo.is_repeat(call.serial, place.layer)
        text_len = None
        if mask is not None:
            text_len = text_len_of(mask, tokens, may_pad=text == "last")
            if not self.is_repeat:
                memo.check_padding(mask, text_len)
        self.order = order_of(tokens, text == "first", place.ulysses.ranks)
        self.layout: dict[str, Any] = {
            "canvas": tokens.canvas,
            "tile": settings.pattern.tile,
            "text_first": self.order.text_first,
            "text_len": text_len,
            "scale": scale,
        }
        self.running: dict[str, Any] = {"backend": settings.backend}
        # Under Ulysses a forward runs without gradients even in training.
        if settings.allow_8bit and not call.gradients:
            self.running["allow_8bit"] = True
        stays_dense = call.dense_step or place.layer < settings.dense_layers
        self.choice = None if stays_dense else settings.pattern.choose(call, place.layer)
        self.density = 1.0
        if self.choice is not None and not isinstance(self.choice, Blocks):
            windows = self.own_heads(self.choice)
            self.density = density(tokens.canvas, settings.pattern.tile, windows, tokens.others)
            self.choice = windows if self.density < 1 else None

    def first_head(self) -> int:
        """The number, in the whole model, of the first head that is here."""
        ulysses, heads = self.place.ulysses, self.place.heads
        share = -(-heads // ulysses.ranks)
        first = ulysses.rank * share
        if self.qkv[0].shape[1] != min(share, heads - first):
            raise ad.InvalidInputError(
                f"{self.place.counts.name} has {self.qkv[0].shape[1]} of the model's {heads} "
                "heads, as under tensor parallelism. Give all heads one window."
            )
        return first

    def own_heads(self, windows: Windows) -> Windows:
        heads = self.qkv[0].shape[1]
        if len(windows) == 1:
            return windows * heads
        return windows[self.first_head() :][:heads]

    def dense(self) -> Tensor:
        """What diffusers would have run."""
        from diffusers.models.attention_dispatch import dispatch_attention_fn

        q, k, v = (tensor.transpose(1, 2) for tensor in self.qkv)
        backend, scale = self.place.dense_backend, self.layout["scale"]
        out: Tensor = dispatch_attention_fn(q, k, v, self.mask, scale=scale, backend=backend)
        return out.transpose(1, 2)

    def run(self) -> Tensor:
        if self.choice is None:
            with self._as_dense():
                return self.dense()
        qkv = list(map(self.order.gather, self.qkv))
        if isinstance(self.choice, Blocks):
            out, share = self._on_blocks(qkv)
        else:
            out, share = ad.sliding_tile(*qkv, **self._window_options()), self.density
        self._count(share, qkv)
        return self.order.scatter(out)

    def run_for_backward(self) -> tuple[Tensor, Tensor, str | None]:
        """Without autograd: the output, and the LSE and the backend that `backward` takes."""
        qkv = list(map(self.order.gather, self.qkv))
        leaves = [tensor.detach().requires_grad_() for tensor in qkv]
        forward, backward = self._backends(leaves)
        if isinstance(self.choice, Blocks):
            out, share = self._on_blocks(qkv)
            self._count(share, leaves)
            lse = out.new_zeros(out.shape[:3], dtype=accumulation_dtype(out.dtype))
            return self.order.scatter(out), lse, f"{forward},{backward}"
        options = self._window_options()
        if self.choice is None:
            with self._as_dense():
                out, lse = ad.sliding_tile(*qkv, **options, return_lse=True)
        else:
            out, lse = ad.sliding_tile(*qkv, **options, return_lse=True)
            self._count(self.density, leaves)
        return self.order.scatter(out), lse, backward

    def backward(self, out: Tensor, lse: Tensor, grad_out: Tensor, backend: Any) -> list[Tensor]:
        *qkv, out, grad_out = map(self.order.gather, (*self.qkv, out, grad_out))
        self.running["backend"] = backend
        if isinstance(self.choice, Blocks):
            # The blocks are chosen again, with autograd, which is off inside an op.
            with torch.inference_mode(False), torch.enable_grad():
                leaves = [tensor.detach().requires_grad_() for tensor in qkv]
                grads = torch.autograd.grad(self._on_blocks(leaves)[0], leaves, grad_out)
        else:
            options = self._window_options()
            grads = ad.backward("sliding_tile", grad_out, *qkv, out=out, lse=lse, **options)
        return list(map(self.order.scatter, grads))

    def _window_options(self) -> dict[str, Any]:
        window = self.choice or tile_counts(self.layout["canvas"], self.layout["tile"])
        return {**self.layout, **self.running, "window": window, "order": "raster"}

    def _on_blocks(self, qkv: list[Tensor]) -> Any:
        assert isinstance(self.choice, Blocks)
        options: dict[str, Any] = {**self.layout, **self.choice._asdict(), **self.running}
        return chosen_block_attention(*qkv, **options)

    def _backends(self, qkv: list[Tensor]) -> Backends:
        q, training = qkv[0], any(tensor.requires_grad for tensor in qkv)

        def explain() -> ad.Choice:
            with torch.set_grad_enabled(training):
                if not isinstance(self.choice, Blocks):
                    return ad.explain("sliding_tile", *qkv, **self._window_options())
                size = block_tokens(self.layout["tile"])
                blocks = -(-q.shape[2] // size)
                mask = q.new_empty(*q.shape[:2], blocks, blocks, dtype=torch.bool)
                return ad.explain("block_sparse", *qkv, mask, block_size=size, **self.running)

        problem = q.shape, q.dtype, q.device, training, self.layout["canvas"], self.choice
        return self.memo.backends(problem, explain)

    def _as_dense(self) -> contextlib.AbstractContextManager[None]:
        if self.is_repeat:
            return contextlib.nullcontext()
        self.place.counts.dense += 1
        return self.settings.pattern.around_dense(self)

    def _count(self, share: Tensor | float, qkv: list[Tensor]) -> None:
        if self.is_repeat:
            return
        counts, backend = self.place.counts, self._backends(qkv)[0]
        counts.sparse += 1
        counts.densities = counts.densities + share
        counts.backends.update([backend] if backend else ())
