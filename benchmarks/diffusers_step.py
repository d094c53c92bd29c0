"""Times one call of a diffusers transformer with random weights: stock, sparsified and calibrating.

The floor of a sparse step is the step with self-attention skipped, plus the op's own time.
"""

import argparse
import contextlib
import math
import random
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import diffusers
import torch
from torch import Tensor

import attn_dispatch as ad
from attn_dispatch.compat.diffusers import Schedule, calibrate, sparsify

Sizes = tuple[int, int, int]
DTYPE = torch.bfloat16
SDPA = torch.nn.functional.scaled_dot_product_attention
# The `top_k` contender keeps this share of the blocks.
BLOCK_SHARE = 0.2


class Workload(NamedTuple):
    model: str
    config: dict[str, Any]
    canvas: Sizes
    tile: Sizes
    window: Sizes
    text: int = 512
    batch: int = 1


WAN_SMALL = {"num_attention_heads": 12, "ffn_dim": 8960, "num_layers": 30}
COGVIDEOX = {"num_attention_heads": 48, "num_layers": 4, "use_rotary_positional_embeddings": True}
HUNYUAN = {"num_layers": 1, "num_single_layers": 1}
FLUX = {"num_layers": 4, "num_single_layers": 8}
WORKLOADS = {
    "wan-1.3b-480p": Workload("Wan", WAN_SMALL, (21, 30, 52), (4, 8, 8), (3, 3, 3)),
    "wan-14b-720p": Workload("Wan", {"num_layers": 3}, (21, 45, 80), (4, 8, 8), (3, 3, 5)),
    "hunyuan-544p": Workload("HunyuanVideo", HUNYUAN, (33, 34, 60), (6, 8, 8), (3, 3, 3), 256),
    "cogvideox-5b": Workload("CogVideoX", COGVIDEOX, (13, 30, 45), (4, 8, 8), (3, 3, 3), 226, 2),
    "ltx": Workload("LTXVideo", {"num_layers": 14}, (21, 16, 22), (4, 4, 4), (3, 3, 3), 128, 2),
    "flux-1024": Workload("Flux", FLUX, (1, 64, 64), (1, 8, 8), (1, 3, 3)),
}


def build(work: Workload, device: str) -> tuple[Any, dict[str, Any]]:
    """The model and one call's inputs."""
    (t, h, w), batch = work.canvas, work.batch
    kind = getattr(diffusers, f"{work.model}Transformer{2 if t == 1 else 3}DModel")
    latents = {
        "CogVideoX": (t, 16, 2 * h, 2 * w),
        "LTXVideo": (t * h * w, 128),
        "Flux": (h * w, 64),
    }
    with torch.device(device):
        model = kind(**work.config).eval()
        torch.nn.Module.to(model, DTYPE)
        shape = latents.get(work.model, (16, t, 2 * h, 2 * w))
        call: dict[str, Any] = {
            "hidden_states": torch.randn(batch, *shape, dtype=DTYPE),
            "encoder_hidden_states": torch.randn(batch, work.text, 4096, dtype=DTYPE),
            "timestep": torch.full((batch,), 0.9 if t == 1 else 900.0),
        }
        pooled = {"pooled_projections": torch.randn(batch, 768, dtype=DTYPE)}
        padded = {"encoder_attention_mask": (torch.arange(work.text) < 40).expand(batch, -1)}
        if work.model == "HunyuanVideo":
            call |= pooled | padded | {"guidance": call["timestep"]}
        if work.model == "CogVideoX":
            angles = torch.randn(t * h * w, 64)
            call["image_rotary_emb"] = angles.cos(), angles.sin()
        if work.model == "LTXVideo":
            call |= padded | {"num_frames": t, "height": h, "width": w}
        if work.model == "Flux":
            ids = torch.cartesian_prod(*map(torch.arange, work.canvas)).float()
            call |= pooled | {"img_ids": ids, "txt_ids": torch.zeros(work.text, 3)}
    return model, call


def random_schedule(work: Workload, layers: int, heads: int) -> Schedule:
    """Windows that no call has had, so that nothing is found in a cache."""
    counts = [-(-size // step) for size, step in zip(work.canvas, work.tile, strict=True)]
    sides = [[*range(1, count, 2), count] for count in counts]
    windows = tuple(
        tuple(tuple(map(random.choice, sides)) for _ in range(heads)) for _ in range(layers)
    )
    return Schedule(tile=work.tile, canvas=work.canvas, windows=(windows,), timesteps=(900,))


class Race:
    def __init__(self, work: Workload, device: str) -> None:
        self.work, self.device = work, device
        self.model, self.call = build(work, device)
        self.densities: dict[str, float] = {}
        self.qkv: list[Tensor] = []
        self.layers = work.config["num_layers"] + work.config.get("num_single_layers", 0)

    def _skip(
        self, query: Tensor, key: Tensor, value: Tensor, *args: Any, **options: Any
    ) -> Tensor:
        if key.shape[2] < math.prod(self.work.canvas):
            return SDPA(query, key, value, *args, **options)
        self.qkv = self.qkv or [query, key, value]
        return value

    def _op_alone(self) -> None:
        work = self.work
        options = {"canvas": work.canvas, "tile": work.tile, "window": work.window}
        options |= {"text_first": work.model != "HunyuanVideo"}
        options |= {"text_len": 40} if work.model == "HunyuanVideo" else {}
        for _ in range(self.layers):
            ad.sliding_tile(*self.qkv, **options, order="raster")

    @contextlib.contextmanager
    def _sparse(self, name: str, **options: Any) -> Iterator[None]:
        handle = sparsify(self.model, tile=self.work.tile, **options)
        yield
        self.densities[name] = statistics.fmean(layer.density or 1 for layer in handle.layers)
        handle.remove()

    def _ms(self, step: Callable[[], object]) -> float:
        """By the clock on the wall, so that the host's time counts."""
        wait = torch.cuda.synchronize if self.device == "cuda" else lambda: None
        wait()
        start = time.perf_counter()
        step()
        wait()
        return (time.perf_counter() - start) * 1e3

    def _step(self) -> None:
        self.model(**self.call)

    def _calibrate(self) -> None:
        with calibrate(self.model, tile=self.work.tile, progress=False):
            self._step()

    @torch.no_grad()
    def round(self) -> dict[str, float]:
        work, times = self.work, {"stock": self._ms(self._step)}
        times["calibrate"] = self._ms(self._calibrate)
        with mock.patch("torch.nn.functional.scaled_dot_product_attention", self._skip):
            times["skipped"] = self._ms(self._step)
        times["op"] = self._ms(self._op_alone)
        block = next(size for size in (256, 128, 64, 1) if math.prod(work.tile) % size == 0)
        ways = {
            "window": work.window,
            "top_k": math.ceil(BLOCK_SHARE * math.prod(work.canvas) / block),
            "schedule": random_schedule(work, self.layers, self.qkv[0].shape[1]),
        }
        for name, value in ways.items():
            with self._sparse(name, **{name: value}):
                times[name] = self._ms(self._step)
        with self._sparse("8 bits", window=work.window, allow_8bit=True):
            times["8 bits"] = self._ms(self._step)
        return times

    def report(self, rounds: list[dict[str, float]]) -> str:
        ms = {name: statistics.median(times[name] for times in rounds) for name in rounds[0]}
        lines = [f"  {name:9} {ms[name]:8.1f} ms" for name in ("stock", "skipped", "op")]
        lines += [
            f"  {name:9} {ms[name]:8.1f} ms, {ms['stock'] / ms[name]:.2f}x, density {density:.1%}"
            for name, density in self.densities.items()
        ]
        lines.append(f"  window over skipped + op: {ms['window'] / (ms['skipped'] + ms['op']):.3f}")
        lines.append(f"  calibrate over stock: {ms['calibrate'] / ms['stock']:.3f}")
        return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", action="append", choices=WORKLOADS, help="default: all")
    parser.add_argument("--rounds", type=int, default=3, help="the contenders take turns")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("it needs a GPU")
    print(
        torch.cuda.get_device_name(), "torch", torch.__version__, "diffusers", diffusers.__version__
    )
    for name in options.workload or WORKLOADS:
        race = Race(WORKLOADS[name], "cuda")
        race.round()
        rounds = [race.round() for _ in range(max(options.rounds, 1))]
        print(f"{name}, {race.layers} layers\n{race.report(rounds)}", flush=True)


if __name__ == "__main__":
    main()
