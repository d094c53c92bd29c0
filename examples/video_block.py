"""A video transformer block over video and text tokens, with a window for each head."""

import argparse
import math

import torch
from torch import Tensor, nn

import attn_dispatch as ad

TILE = (4, 4, 4)
# In tiles: a head that looks around, one that looks through time, and two that look along lines.
WINDOWS = [(1, 3, 3), (3, 1, 1), (1, 1, 3), (1, 3, 1)]


class VideoBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.mix = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor, canvas: tuple[int, ...], text_len: Tensor) -> Tensor:
        """`x` is `[B,S,C]`: the video in plain row-major order, then padded text."""
        q, k, v = self.qkv(x).unflatten(-1, (3, len(WINDOWS), -1)).permute(2, 0, 3, 1, 4)
        out = ad.sliding_tile(
            q, k, v, canvas=canvas, tile=TILE, window=WINDOWS, order="raster", text_len=text_len
        )
        x = x + self.mix(out.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


def main(canvas: tuple[int, ...], width: int, steps: int) -> list[float]:
    """Trains the block to take the noise out of a video, and returns the losses."""
    torch.manual_seed(0)
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    block = VideoBlock(width).to(device)
    optimizer = torch.optim.Adam(block.parameters(), 3e-3)
    video, text_len = math.prod(canvas), torch.tensor([16, 5], device=device)
    losses = []
    for step in range(steps):
        colour = torch.randn(2, 1, width, device=device)
        noisy = colour + torch.randn(2, video + 16, width, device=device)
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type != "cpu"):
            loss = (block(noisy, tuple(canvas), text_len)[:, :video] - colour).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        print(f"step {step}: loss {losses[-1]:.3f}")
    return losses


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--canvas", type=int, nargs=3, default=(9, 14, 18), help="any T H W")
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--steps", type=int, default=20)
    main(**vars(parser.parse_args()))
