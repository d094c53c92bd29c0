"""Calibrates a diffusers pipeline, saves its schedule, and runs it dense and sparse.

By default the pipeline is a tiny Wan with random weights, whose attention is spread evenly: that
only shows the calls. `--checkpoint Wan-AI/Wan2.1-T2V-1.3B-Diffusers` runs a real one.
"""

import argparse
import time
from pathlib import Path
from typing import Any

import diffusers
import torch

from attn_dispatch.compat.diffusers import calibrate, sparsify


def tiny_pipeline() -> tuple[Any, dict[str, Any]]:
    """With no text encoder and no VAE, it goes from embeddings to latents."""
    torch.manual_seed(0)
    transformer = diffusers.WanTransformer3DModel(
        num_layers=2, num_attention_heads=2, attention_head_dim=64, ffn_dim=64, text_dim=16
    )
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    absent = dict.fromkeys(("tokenizer", "text_encoder", "vae"))
    pipe = diffusers.WanPipeline(transformer=transformer, scheduler=scheduler, **absent)
    prompt, negative = torch.randn(2, 1, 8, 16)
    call = {"prompt_embeds": prompt, "negative_prompt_embeds": negative}
    return pipe, call | {"num_frames": 9, "height": 128, "width": 192}


def main(
    checkpoint: str | None, prompt: str, steps: int | None, recall: float | None, output: Path
) -> None:
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    if checkpoint:
        pipe = diffusers.DiffusionPipeline.from_pretrained(checkpoint, torch_dtype=torch.bfloat16)
        call, tile = {"prompt": prompt}, None
    else:
        (pipe, call), tile = tiny_pipeline(), (1, 4, 4)
    pipe.to(device)
    call = {name: v.to(device) if torch.is_tensor(v) else v for name, v in call.items()}
    call["num_inference_steps"] = steps or (50 if checkpoint else 3)
    recall = (0.9 if checkpoint else 0.3) if recall is None else recall

    def generate(label: str) -> torch.Tensor:
        start, generator = time.perf_counter(), torch.Generator().manual_seed(0)
        latents = pipe(**call, generator=generator, output_type="latent")[0].float().cpu()
        print(f"{label}: {time.perf_counter() - start:.2f} s")
        return latents

    with calibrate(pipe, recall=recall, tile=tile) as schedule:
        generate("calibrating")
    schedule.save(output)
    print(f"{schedule.report()}\nto draw it: attn-dispatch show {output} -o schedule.png")

    dense = generate("dense")
    for label, pattern in (("schedule", {"schedule": output}), ("top_p", {"top_p": recall})):
        handle = sparsify(pipe, tile=tile, **pattern)
        gap = (generate(label) - dense).norm() / dense.norm()
        print(f"{handle.report()}\nthe latents differ from the dense ones by {gap:.1%}")
        handle.remove()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoint", help="a folder or a name on the Hub")
    parser.add_argument("--prompt", default="A fox trots through fresh snow.")
    parser.add_argument("--steps", type=int, help="default: 50, or 3 for the tiny model")
    parser.add_argument("--recall", type=float, help="default: 0.9, or 0.3 for the tiny model")
    parser.add_argument("--output", type=Path, default=Path("schedule.json"))
    main(**vars(parser.parse_args()))
