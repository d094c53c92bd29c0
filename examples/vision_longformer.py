"""A Vision Longformer attention layer, with its global token and all its biases."""

import argparse

import torch
from torch import Tensor, nn

import attn_dispatch as ad


class LongformerAttention(nn.Module):
    """Takes `[B, G + nx*ny, C]`: the global tokens, then the image row by row."""

    def __init__(self, width: int, heads: int, window: int, num_global: int = 1) -> None:
        super().__init__()
        self.heads, self.window, self.num_global = heads, window, num_global
        self.local_qkv, self.global_qkv = nn.Linear(width, 3 * width), nn.Linear(width, 3 * width)
        self.local_mix, self.global_mix = nn.Linear(width, width), nn.Linear(width, width)
        self.rel_bias = nn.Parameter(0.02 * torch.randn(heads, 4 * window - 1, 4 * window - 1))
        self.local_to_global = nn.Parameter(0.02 * torch.randn(heads, num_global))
        self.global_to_local = nn.Parameter(0.02 * torch.randn(heads, num_global, 1))
        self.global_to_global = nn.Parameter(0.02 * torch.randn(heads, num_global, num_global))

    def split(self, projected: Tensor) -> Tensor:
        return projected.unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)

    def forward(self, x: Tensor, grid: tuple[int, int]) -> Tensor:
        first = self.num_global
        image = ad.sliding_chunk_2d(
            *self.split(self.local_qkv(x)),
            grid=grid,
            window=self.window,
            num_global=first,
            rel_bias=self.rel_bias,
            global_bias=self.local_to_global,
        )[:, :, first:]
        # The global queries have their own projections and biases, so their few rows are dense.
        q, k, v = self.split(self.global_qkv(x))
        to_image = self.global_to_local.expand(-1, -1, x.shape[1] - first)
        bias = torch.cat([self.global_to_global, to_image], -1).to(q.dtype)
        summary = nn.functional.scaled_dot_product_attention(q[:, :, :first], k, v, bias)
        summary, image = (part.transpose(1, 2).flatten(2) for part in (summary, image))
        return torch.cat([self.global_mix(summary), self.local_mix(image)], 1)


def main(side: int, window: int) -> dict[str, float]:
    """Runs a forward and a backward, and returns the size of each parameter's gradient."""
    torch.manual_seed(0)
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    layer = LongformerAttention(width=96, heads=3, window=window).to(device)
    x = torch.randn(2, 1 + side * side, 96, device=device)
    with torch.autocast(device.type, torch.float16, enabled=device.type != "cpu"):
        out = layer(x, (side, side))
    out.float().square().sum().backward()
    norms = {
        name: p.grad.norm().item() for name, p in layer.named_parameters() if p.grad is not None
    }
    for name, norm in norms.items():
        print(f"{name}: gradient norm {norm:.3g}")
    return norms


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=56)
    parser.add_argument("--window", type=int, default=7)
    main(**vars(parser.parse_args()))
