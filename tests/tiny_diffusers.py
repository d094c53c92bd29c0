"""Tiny diffusers transformers, their inputs, and the same models under a dense mask."""

import contextlib
import itertools
import math

import diffusers
import torch
from torch.overrides import TorchFunctionMode

HEADS, TEXT, WIDTH = 2, 6, 8
CANVAS, TILE, WINDOW = (3, 5, 6), (1, 2, 2), (1, 1, 3)
PER_HEAD = [(1, 1, 3), (3, 1, 1)]
NAMES = ("wan", "hunyuan", "cogvideox", "ltx", "flux")


def build(name, head_size=16, **changes):
    torch.manual_seed(0)
    axes = (head_size // 4, 3 * head_size // 8, 3 * head_size // 8)
    common = {"num_attention_heads": HEADS, "attention_head_dim": head_size, "num_layers": 2}
    common |= {"in_channels": 4, "out_channels": 4}
    two_streams = {"num_layers": 1, "num_single_layers": 1, "pooled_projection_dim": WIDTH}
    kind, config = {
        "wan": ("WanTransformer3DModel", {"text_dim": WIDTH, "ffn_dim": 16, "freq_dim": 16}),
        "hunyuan": (
            "HunyuanVideoTransformer3DModel",
            {"text_embed_dim": WIDTH, "rope_axes_dim": axes, "num_refiner_layers": 1} | two_streams,
        ),
        "cogvideox": (
            "CogVideoXTransformer3DModel",
            {"text_embed_dim": WIDTH, "time_embed_dim": 8, "max_text_seq_length": TEXT}
            | {"sample_width": 12, "sample_height": 10, "sample_frames": 9},
        ),
        "ltx": (
            "LTXVideoTransformer3DModel",
            {"caption_channels": WIDTH, "cross_attention_dim": HEADS * head_size},
        ),
        "flux": (
            "FluxTransformer2DModel",
            {"joint_attention_dim": WIDTH, "axes_dims_rope": axes} | two_streams,
        ),
    }[name]
    return getattr(diffusers, kind)(**common | config | changes)


def canvas_of(name, canvas=CANVAS):
    return (1, *canvas[1:]) if name == "flux" else canvas


def positions(canvas):
    return torch.tensor(list(itertools.product(*map(range, canvas))), dtype=torch.float32)


def inputs(name, canvas=CANVAS, timestep=900.0, batch=2):
    torch.manual_seed(1)
    t, h, w = canvas = canvas_of(name, canvas)
    shape = {"cogvideox": (t, 4, 2 * h, 2 * w), "ltx": (t * h * w, 4), "flux": (h * w, 4)}
    call = {
        "hidden_states": torch.randn(batch, *shape.get(name, (4, t, 2 * h, 2 * w))),
        "encoder_hidden_states": torch.randn(batch, TEXT, WIDTH),
        "timestep": torch.full((batch,), timestep / (1000 if name == "flux" else 1)),
        "return_dict": False,
    }
    if name in ("hunyuan", "ltx"):
        call["encoder_attention_mask"] = torch.arange(TEXT) < torch.tensor([[4], [TEXT]])[:batch]
    if name in ("hunyuan", "flux"):
        call["pooled_projections"] = torch.randn(batch, WIDTH)
    if name == "hunyuan":
        call["guidance"] = torch.full((batch,), 6000.0)
    if name == "ltx":
        call |= {"num_frames": t, "height": h, "width": w}
    if name == "flux":
        call |= {"img_ids": positions(canvas), "txt_ids": torch.zeros(TEXT, 3)}
    return call


def window_mask(canvas, tile, window, before=0, after=0):
    """`[heads or 1,S,S]` by the definition in docs/ops.md, with none of the package's code."""
    masks = []
    for sizes in window if isinstance(window[0], tuple) else [window]:
        axes = []
        for length, step, size in zip(canvas, tile, sizes, strict=True):
            count = math.ceil(length / step)
            size, tiles = min(size, count), torch.arange(length) // step
            first = (tiles - size // 2).clamp(0, count - size)[:, None]
            axes.append(((first <= tiles) & (tiles < first + size)).float())
        video = torch.kron(torch.kron(*axes[:2]), axes[2])
        masks.append(torch.nn.functional.pad(video, (before, after) * 2, value=1).bool())
    return torch.stack(masks)


def mask_for(name, window=WINDOW, canvas=CANVAS, tile=TILE):
    sides = {"hunyuan": (0, TEXT), "cogvideox": (TEXT, 0), "flux": (TEXT, 0)}.get(name, (0, 0))
    return window_mask(canvas_of(name, canvas), tile, window, *sides)


class Masked(TorchFunctionMode):
    """Gives each self-attention call of a stock model the next of `masks`; None is dense."""

    def __init__(self, *masks):
        super().__init__()
        self.tokens = next(mask for mask in masks if mask is not None).shape[-1]
        self.masks, self.seen = itertools.cycle(masks), []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.nn.functional.scaled_dot_product_attention:
            args, kwargs = (), dict(zip(("query", "key", "value"), args, strict=False)) | kwargs
            if kwargs["query"].shape[2] == kwargs["key"].shape[2] == self.tokens:
                self.seen.append((kwargs["query"], kwargs["key"]))
                if (mask := next(self.masks)) is not None:
                    mask, own = mask.to(kwargs["query"].device), kwargs["attn_mask"]
                    kwargs["attn_mask"] = mask[None] if own is None else mask & own
        return function(*args, **(kwargs or {}))


def gradients_of(model, out):
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    upstream = torch.randn(out.shape, generator=torch.Generator().manual_seed(2)).to(out)
    return torch.autograd.grad(out, weights, upstream, materialize_grads=True)


def results(model, call, *masks):
    """The output and every weight's gradient."""
    with Masked(*masks) if masks else contextlib.nullcontext():
        out = model(**call)[0]
    return [out, *gradients_of(model, out)]


def assert_same(got, expected):
    torch.testing.assert_close(got, expected, atol=2e-4, rtol=2e-4)


def calls(handle):
    return [(layer.sparse_calls, layer.dense_calls) for layer in handle.layers]
