"""A decode loop over a ragged batch. On a GPU, one CUDA graph serves every step."""

import argparse
from collections.abc import Callable

import torch
from torch import Tensor, nn

import attn_dispatch as ad

HEADS, KV_HEADS, HEAD_SIZE, VOCABULARY = 8, 2, 64, 1000


class Decoder(nn.Module):
    """One attention layer with random weights. Its state changes only in place."""

    def __init__(self, lengths: list[int], capacity: int) -> None:
        super().__init__()
        width = HEADS * HEAD_SIZE
        self.embed = nn.Embedding(VOCABULARY, width)
        self.qkv = nn.Linear(width, (HEADS + 2 * KV_HEADS) * HEAD_SIZE)
        self.logits = nn.Linear(width, VOCABULARY, bias=False)
        # Random keys and values stand in for the prompts.
        self.k = nn.Buffer(torch.randn(len(lengths), KV_HEADS, capacity, HEAD_SIZE))
        self.v = nn.Buffer(torch.randn_like(self.k))
        self.lengths = nn.Buffer(torch.tensor(lengths))
        self.tokens = nn.Buffer(torch.zeros_like(self.lengths))

    @torch.no_grad()
    def step(self) -> None:
        projected = self.qkv(self.embed(self.tokens)).unflatten(-1, (-1, HEAD_SIZE))
        q, k, v = projected.split([HEADS, KV_HEADS, KV_HEADS], 1)
        rows = torch.arange(len(self.lengths), device=q.device)
        self.k[rows, :, self.lengths] = k
        self.v[rows, :, self.lengths] = v
        self.lengths.add_(1)
        out = ad.call("split_k", q[:, :, None], self.k, self.v, kv_lens=self.lengths)
        self.tokens.copy_(self.logits(out.flatten(1)).argmax(-1))


def captured(step: Callable[[], None]) -> Callable[[], None]:
    """The lengths stay on the GPU, so each replay sees the new ones."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return graph.replay


def main(prompt: int, steps: int, eager: bool) -> Tensor:
    """Returns the tokens, `[B, steps]`."""
    torch.manual_seed(0)
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    decoder = Decoder([prompt, prompt // 7, 0], prompt + steps).to(device)
    decoder.step()  # The first step loads the kernels, which must not happen during capture.
    step = captured(decoder.step) if device.type == "cuda" and not eager else decoder.step
    tokens = [decoder.tokens.clone()]
    for _ in range(steps - 1):
        step()
        tokens.append(decoder.tokens.clone())
    generated = torch.stack(tokens, 1)
    print(generated)
    return generated


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompt", type=int, default=4096, help="tokens in the longest prompt")
    parser.add_argument("--steps", type=int, default=16)
    parser.add_argument("--eager", action="store_true", help="use no CUDA graph")
    main(**vars(parser.parse_args()))
