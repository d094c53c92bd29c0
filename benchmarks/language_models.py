"""Four layers of a Transformers model in bf16, on our attention and on the built-in ones.

Each has a published model's attention, random weights, a narrow MLP and a small vocabulary.
"""

import argparse
import itertools
import statistics
import time
from typing import Any

import torch
import transformers
from torch import Tensor

from attn_dispatch.bench.timing import median_ms, peak_bytes
from attn_dispatch.compat.transformers import register

SHARED = {"num_hidden_layers": 4, "intermediate_size": 256, "vocab_size": 1024, "pad_token_id": 0}
# Gemma 2 9B, gpt-oss-20b, Gemma 3 12B, Mistral 7B v0.1 and DeepSeek-V3.
MODELS: dict[str, dict[str, Any]] = {
    "gemma2": {"hidden_size": 3584, "num_attention_heads": 16, "num_key_value_heads": 8},
    "gpt_oss": {"num_local_experts": 4},
    "gemma3_text": {
        "hidden_size": 3840,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "sliding_window": 1024,
        "layer_types": ["sliding_attention"] * 3 + ["full_attention"],
    },
    "mistral": {},
    "deepseek_v3": {"first_k_dense_replace": 4},
}
WARM_STEPS, TIMED_STEPS = 8, 40


def build(family: str, attention: str, device: str) -> Any:
    config = transformers.AutoConfig.for_model(family, **SHARED, **MODELS[family])
    config.max_position_embeddings = 1 << 17
    torch.manual_seed(0)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(
            config, attn_implementation=attention, dtype=torch.bfloat16
        )
    model.generation_config.eos_token_id = None
    return model.eval()


class Clock(transformers.LogitsProcessor):
    """Notes when each step's logits are ready."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        scores[0, 0].item()
        self.times.append(time.perf_counter())
        return scores


@torch.no_grad()
def filled_cache(model: Any, tokens: Tensor, static: bool) -> Any:
    """Random keys and values for all but the last token, since eager attention cannot prefill."""
    probe, length = transformers.DynamicCache(), tokens.shape[1] - 1
    model(tokens[:, :1], None, None, probe)
    cache: Any = transformers.DynamicCache(config=model.config)
    if static:
        cache = transformers.StaticCache(model.config, length + 1 + WARM_STEPS + TIMED_STEPS)
    for number, layer in enumerate(probe.layers):
        shapes = [(*t.shape[:2], length, t.shape[3]) for t in (layer.keys, layer.values)]
        cache.update(*(layer.keys.new_empty(shape).normal_() for shape in shapes), number)
    return cache


def token_ms(model: Any, batch: int, length: int, static: bool) -> float:
    """A step of `generate` on a left-padded batch. It compiles the step for a static cache."""
    tokens = torch.randint(1, SHARED["vocab_size"], (batch, length), device=model.device)
    padding = torch.arange(batch, device=model.device)[:, None] * (length // (4 * batch))
    clock = Clock()
    model.generate(
        tokens,
        attention_mask=(torch.arange(length, device=model.device) >= padding).long(),
        past_key_values=filled_cache(model, tokens, static),
        max_new_tokens=WARM_STEPS + TIMED_STEPS,
        do_sample=False,
        logits_processor=[clock],
    )
    return 1e3 * statistics.median(b - a for a, b in itertools.pairwise(clock.times[WARM_STEPS:]))


def prompt_step(model: Any, length: int, train: bool) -> Any:
    tokens = torch.randint(1, SHARED["vocab_size"], (1, length), device=model.device)

    @torch.set_grad_enabled(train)
    def step() -> None:
        logits = model(tokens, use_cache=False).logits
        if train:
            torch.autograd.grad(logits.float().square().mean(), list(model.parameters()))

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("family", choices=MODELS)
    parser.add_argument("mode", choices=["dynamic", "static", "prefill", "train"])
    parser.add_argument("--attention", nargs="+", default=["attn_dispatch", "eager"])
    parser.add_argument("--batch", type=int, default=8, help="when decoding; a prompt is one row")
    parser.add_argument("--length", type=int, default=16384)
    parser.add_argument("--device", default="cuda")
    args = parser.parse_args()
    register()
    for attention in args.attention:
        model = build(args.family, attention, args.device)
        if args.mode in ("dynamic", "static"):
            ms = token_ms(model, args.batch, args.length, args.mode == "static")
            print(f"{attention}: {ms:.2f} ms a token", flush=True)
            continue
        step = prompt_step(model, args.length, args.mode == "train")
        step()
        ms, peak = median_ms(step, args.device, 0.3)[0], peak_bytes(step, args.device)
        print(f"{attention}: {ms:.1f} ms, {peak / 2**30:.2f} GiB", flush=True)


if __name__ == "__main__":
    main()
