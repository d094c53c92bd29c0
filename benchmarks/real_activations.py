"""`attn_dispatch.patterns` against dense attention, on an image encoder's queries and keys.

    pip install transformers scikit-image && python benchmarks/real_activations.py

It downloads facebook/dinov2-small, runs it on the CPU, and prints the table in docs/patterns.md.
"""

from unittest import mock

import skimage.data
import torch
from torch.nn.functional import interpolate, scaled_dot_product_attention
from transformers import AttentionInterface, AutoModel

import attn_dispatch as ad
from attn_dispatch import patterns
from attn_dispatch.compat._chosen_blocks import chosen_block_attention

PATCH = 14
LAYERS = range(1, 12, 2)
# The class token is the text.
IMAGE = {"canvas": (1, 53, 78), "tile": (1, 8, 8), "text_first": True}
WINDOWED = IMAGE | {"order": "raster"}
COLUMNS = [
    "`recall` less exact, worst head",
    "Windows: recall, mean",
    "worst head",
    "density",
    "error",
    "`top_p=0.9`: recall",
    "density",
    "error",
    "`top_k=13`: recall",
    "density",
    "error",
]


def activations(patches=IMAGE["canvas"][1:]):
    """Each layer's q, k and v for a photo of a motorcycle, 741x500, by default enlarged by half."""
    photo = torch.from_numpy(skimage.data.stereo_motorcycle()[0]).permute(2, 0, 1)[None] / 255
    size = [PATCH * count for count in patches]
    photo = interpolate(photo, size, mode="bicubic")
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    seen = []

    def record(module, q, k, v, *_, **__):
        seen.append((q, k, v))
        return scaled_dot_product_attention(q, k, v).transpose(1, 2), None

    AttentionInterface.register("record", record)
    model = AutoModel.from_pretrained("facebook/dinov2-small", attn_implementation="record")
    model((photo - mean) / deviation)
    return seen


def dense_lse(q, k):
    parts = [(rows @ k.mT * q.shape[3] ** -0.5).logsumexp(-1) for rows in q.split(256, 2)]
    return torch.cat(parts, 2)


def exact_recall(lse, dense):
    return (lse - dense).exp().mean(-1)[0]


def error(out, dense):
    return (out - dense).norm() / dense.norm()


def windows_row(q, k, v, dense_out):
    window = patterns.search_windows(q, k, **WINDOWED, recall=0.9)
    out, lse = ad.sliding_tile(q, k, v, **WINDOWED, window=window, return_lse=True)
    exact = exact_recall(lse, dense_lse(q, k))
    # Other queries than those that chose the windows.
    estimate = patterns.recall("sliding_tile", q, k, **WINDOWED, window=window, seed=1)[0]
    found = patterns.window_recalls(q, k, **WINDOWED, samples=1)
    density = sum(found.densities[found.windows.index(own)] for own in window) / len(window)
    gap = (estimate - exact).abs().max()
    return [gap, exact.mean(), exact.min(), density, error(out, dense_out)]


def blocks_row(q, k, v, dense_out, **choice):
    with mock.patch.object(ad, "block_sparse", wraps=ad.block_sparse) as spy:
        out, density = chosen_block_attention(q, k, v, **IMAGE, **choice)
    tensors, options = spy.call_args
    _, lse = ad.block_sparse(*tensors, **options, return_lse=True)
    return [exact_recall(lse, dense_lse(*tensors[:2])).mean(), density, error(out, dense_out)]


@torch.no_grad()
def main():
    layers = activations()
    print("| Layer |", " | ".join(COLUMNS), "|\n|" + "---|" * (len(COLUMNS) + 1))
    for layer in LAYERS:
        inputs = (*layers[layer], scaled_dot_product_attention(*layers[layer]))
        row = windows_row(*inputs) + blocks_row(*inputs, top_p=0.9) + blocks_row(*inputs, top_k=13)
        print(f"| {layer} |", " | ".join(f"{figure:.3f}" for figure in row), "|", flush=True)


if __name__ == "__main__":
    main()
