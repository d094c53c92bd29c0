"""The relative error of an 8-bit forward: |out - exact| / |exact|, in norm, beside its bar.

`exact` is fp64 attention on the same 16-bit inputs. The last rows are layers of DINOv2 on a photo,
which need `pip install transformers scikit-image` and a download, or a file saved where those were.
"""

import argparse
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

import attn_dispatch as ad
from attn_dispatch.plugin import replacing
from attn_dispatch.testing import forced_kernel

FORMAT_VERSION = 1
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
BLOCK = 64
BAR, REAL_BAR = 0.045, 0.025
KEYS, MANY_KEYS = 4096, 120_000
# Every 32nd channel is offset so far that plain e4m3, with one scale for each head, errs by 0.14.
QUERY_OFFSET, KEY_OFFSET = 2, 12

Layers = dict[int, Sequence[Tensor]]


class Inputs(NamedTuple):
    name: str
    bar: float
    tensors: Sequence[Tensor]
    seen: int | None = None
    """How many of the keys the queries see, if not all. A multiple of `BLOCK`."""


def synthetic(head_size: int) -> Iterator[Inputs]:
    generator = torch.Generator().manual_seed(0)

    def randn(heads: int, queries: int, keys: int) -> list[Tensor]:
        lengths = queries, keys, keys
        return [torch.randn(1, heads, n, head_size, generator=generator) for n in lengths]

    q, k, v = randn(4, 1024, KEYS)
    yield Inputs("randn", BAR, (q, k, v))
    yield Inputs("2 * randn", BAR, (2 * q, 2 * k, 2 * v))
    outliers = torch.arange(head_size) % 32 == 0
    offset = q + QUERY_OFFSET * outliers, k + KEY_OFFSET * outliers, v
    yield Inputs("outlier channels", BAR, offset)
    q, k, v = randn(1, 256, 2 * MANY_KEYS)
    keys, values = k[:, :, :MANY_KEYS], v[:, :, :MANY_KEYS]
    yield Inputs(f"{MANY_KEYS:,} keys", BAR, (q, keys, values))
    yield Inputs(f"{MANY_KEYS:,} keys, values of mean 1", BAR, (q, keys, values + 1))
    # A kernel may take the mean off the values. This one it cannot, so its sums grow all the way.
    v = torch.cat([values + 1, v[:, :, MANY_KEYS:] - 1], 2)
    yield Inputs("the same, beside as many unseen of mean -1", BAR, (q, k, v), MANY_KEYS)


def recorded(patches: Sequence[int], query_step: int) -> Layers:
    import real_activations

    layers = real_activations.activations(patches)
    kept = {n: (layers[n][0][:, :, ::query_step], *layers[n][1:]) for n in real_activations.LAYERS}
    return {n: [tensor.half().contiguous() for tensor in qkv] for n, qkv in kept.items()}


def loaded(path: Path) -> Layers:
    saved = torch.load(path)
    if not isinstance(saved, dict) or saved.get("version") != FORMAT_VERSION:
        raise ValueError(f"{path} holds no activations of format version {FORMAT_VERSION}")
    layers: Layers = saved["layers"]
    return layers


def exact_attention(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    k, v = k.double(), v.double()
    return torch.cat([(scale * rows.double() @ k.mT).softmax(-1) @ v for rows in q.split(64, 2)], 2)


def relative_error(inputs: Inputs, head_size: int, dtype: torch.dtype, device: str) -> float:
    """Narrower heads are padded with zeros, which changes no score."""
    q, k, v = (tensor.to(device, dtype) for tensor in inputs.tensors)
    seen, scale = inputs.seen or k.shape[2], q.shape[3] ** -0.5
    chosen = torch.arange(0, k.shape[2], BLOCK, device=device) < seen
    mask = chosen.repeat(1, -(-q.shape[2] // BLOCK), 1)
    padded = (pad(tensor, (0, head_size - tensor.shape[3])) for tensor in (q, k, v))
    out = ad.call("block_sparse", *padded, mask, scale=scale, allow_8bit=True)[..., : v.shape[3]]
    exact = exact_attention(q, k[:, :, :seen], v[:, :, :seen], scale)
    return float((out - exact).norm() / exact.norm())


def arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="sm90")
    parser.add_argument("--kernel", default="8-bit", help='its name; "" for the unnamed one')
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--dtype", choices=DTYPES, default="bf16")
    parser.add_argument("--head-size", type=int, choices=(64, 128), default=128)
    parser.add_argument("--patches", type=int, nargs=2, default=(53, 78), help="the photo's size")
    parser.add_argument("--query-step", type=int, default=1, help="keep one query in this many")
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--save", type=Path, metavar="FILE", help="only write the activations")
    source.add_argument("--load", type=Path, metavar="FILE", help="read the activations")
    source.add_argument("--synthetic", action="store_true", help="leave the activations out")
    options = parser.parse_args(argv)
    if min(options.query_step, *options.patches) < 1:
        parser.error("--query-step and --patches must be at least 1")
    if options.device.startswith("cuda") and not options.save and not torch.cuda.is_available():
        parser.error("it needs a GPU, or --device")
    return options


@torch.no_grad()
def main(argv: Sequence[str] | None = None) -> None:
    options = arguments(argv)
    layers: Layers = {}
    if not options.synthetic:
        layers = (
            loaded(options.load) if options.load else recorded(options.patches, options.query_step)
        )
    if options.save:
        with replacing(options.save) as draft:
            torch.save({"version": FORMAT_VERSION, "layers": layers}, draft)
        return
    real = [
        Inputs(f"DINOv2, layer {layer}, {qkv[1].shape[2]:,} keys", REAL_BAR, qkv)
        for layer, qkv in layers.items()
    ]
    print("| Inputs | Error | Bar | |\n|---|---|---|---|")
    misses = []
    with forced_kernel(options.backend, options.kernel):
        for inputs in (*synthetic(options.head_size), *real):
            error = relative_error(inputs, options.head_size, DTYPES[options.dtype], options.device)
            verdict = "holds" if error <= inputs.bar else "MISSED"
            print(f"| {inputs.name} | {error:.4f} | {inputs.bar} | {verdict} |", flush=True)
            misses += [] if error <= inputs.bar else [inputs.name]
    if misses:
        raise SystemExit(f"over the bar: {'; '.join(misses)}")


if __name__ == "__main__":
    main()
