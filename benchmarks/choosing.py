"""What choosing a pattern costs on a GPU: python benchmarks/choosing.py

Blocks: all of `chosen_block_attention`, against `block_sparse` alone on the same mask and on tokens
that are already in order. Windows: what `window_recalls` adds to dense attention. All is eager.
"""

import functools
import math
import statistics
import time
from unittest import mock

import torch
from torch.nn.functional import scaled_dot_product_attention

import attn_dispatch as ad
from attn_dispatch import patterns
from attn_dispatch.bench.timing import medians_in_turns
from attn_dispatch.compat._chosen_blocks import chosen_block_attention

VIDEOS = {"wan-480p": ((21, 30, 52), 12), "wan-720p": ((21, 45, 80), 40)}
DENSITY = 0.2


def activations(canvas, heads):
    """Random `[B,S,H,D]` views."""
    shape = (1, math.prod(canvas), heads, 128)
    return [torch.randn(shape, dtype=torch.bfloat16, device="cuda").transpose(1, 2) for _ in "qkv"]


def block_steps(qkv, canvas, tile, choice):
    """The whole, the call of `block_sparse` within it, and the density."""
    # The means of random blocks hardly differ, so `top_p` keeps about that share of them.
    amount = DENSITY if choice == "top_p" else round(DENSITY * math.prod(canvas) / math.prod(tile))
    whole = functools.partial(
        chosen_block_attention, *qkv, canvas=canvas, tile=tile, **{choice: amount}
    )
    with mock.patch.object(ad, "block_sparse", wraps=ad.block_sparse) as spy:
        _, density = whole()
    op = functools.partial(ad.block_sparse, *spy.call_args.args, **spy.call_args.kwargs)
    return whole, op, density.item()


def window_steps(qkv, canvas):
    options = {"canvas": canvas, "tile": (4, 8, 8), "order": "raster"}
    dense = functools.partial(scaled_dot_product_attention, *qkv)
    return lambda: (dense(), patterns.window_recalls(*qkv[:2], **options)), dense


def in_turns(steps, seconds):
    return [ms for ms, _ in medians_in_turns(steps, "cuda", seconds)]


def host_ms(step):
    """How long a call takes to return, with the GPU idle when it starts."""
    times = []
    for _ in range(7):
        torch.cuda.synchronize()
        start = time.perf_counter()
        step()
        times.append(1e3 * (time.perf_counter() - start))
    return statistics.median(times)


def main(timed=in_turns, seconds=1.0):
    print(torch.cuda.get_device_name(), "torch", torch.__version__)
    for name, (canvas, heads) in VIDEOS.items():
        qkv = activations(canvas, heads)
        for tile in ((4, 4, 4), (4, 8, 8)):
            for choice in ("top_k", "top_p"):
                *steps, density = block_steps(qkv, canvas, tile, choice)
                whole, op = timed(steps, seconds)
                print(
                    f"{name}, tile {tile}, {choice}: density {density:.3f}, {whole:.2f} ms against "
                    f"{op:.2f} ms, {whole / op - 1:+.1%}",
                    flush=True,
                )
        both, dense = timed(window_steps(qkv, canvas), seconds)
        print(f"{name}, window_recalls adds {both - dense:.2f} ms to {dense:.2f} ms", flush=True)

    canvas, heads = VIDEOS["wan-480p"]
    qkv = activations(canvas, heads)
    whole, op, _ = block_steps(qkv, canvas, (4, 4, 4), "top_p")
    steps = {"blocks": whole, "block_sparse": op, "windows and dense": window_steps(qkv, canvas)[0]}
    print("host, ms:", ", ".join(f"{name} {host_ms(step):.2f}" for name, step in steps.items()))


if __name__ == "__main__":
    main()
