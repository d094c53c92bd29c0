"""A FloydNet-style model learns all-pairs shortest paths on padded batches of random graphs."""

import argparse

import torch
from torch import Tensor, nn

import attn_dispatch as ad


class Block(nn.Module):
    """Updates each pair (i, k) from the pairs (i, j) and (j, k), as Floyd-Warshall does."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 5 * width))
        self.mix = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )

    def forward(self, pairs: Tensor, keep: Tensor) -> Tensor:
        # Five [B,H,N,N,D] views of one projection. Nothing is copied.
        parts = self.project(pairs).unflatten(-1, (5, self.heads, -1)).permute(3, 0, 4, 1, 2, 5)
        q, k_ij, v_ij, k_jk, v_jk = parts
        out = ad.call("floyd", q, k_ij, v_ij, k_jk, v_jk, mask=keep)
        pairs = pairs + self.mix(out.permute(0, 2, 3, 1, 4).flatten(3))
        return pairs + self.mlp(pairs)


class Model(nn.Module):
    def __init__(self, width: int = 32, heads: int = 2, depth: int = 2) -> None:
        super().__init__()
        self.embed = nn.Linear(1, width)
        self.blocks = nn.ModuleList(Block(width, heads) for _ in range(depth))
        self.read = nn.Linear(width, 1)

    def forward(self, lengths: Tensor, real: Tensor) -> Tensor:
        pairs = self.embed(4 * lengths[..., None] - 2)
        for block in self.blocks:
            pairs = block(pairs, real[:, None, :, None, :])  # [B,1,I,1,J], True = attend
        return self.read(pairs).squeeze(-1)


def random_graphs(count: int, nodes: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Edge lengths, which pairs are not padding, and the true distances: each `[B,N,N]`."""
    node = torch.arange(nodes, device=device)
    present = node < torch.randint(nodes * 3 // 4, nodes + 1, (count, 1), device=device)
    real = present[:, :, None] & present[:, None, :]
    lengths = torch.rand(count, nodes, nodes, device=device) * (node[:, None] != node)
    distances = lengths.masked_fill(~real, torch.inf)
    for j in range(nodes):
        distances = distances.minimum(distances[:, :, j, None] + distances[:, None, j, :])
    return lengths, real, distances


def main(nodes: int, steps: int) -> float:
    """Trains, and returns the share of the distances' variance explained on new graphs."""
    torch.manual_seed(0)
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    model = Model().to(device)
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=steps)
    for step in range(steps):
        lengths, real, distances = random_graphs(16, nodes, device)
        loss = nn.functional.mse_loss(model(lengths, real)[real], distances[real])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        if step % 50 == 0:
            print(f"step {step}: loss {loss.item():.4f}")
    lengths, real, distances = random_graphs(64, nodes, device)
    with torch.no_grad():
        loss = nn.functional.mse_loss(model(lengths, real)[real], distances[real])
    explained = 1 - (loss / distances[real].var()).item()
    print(f"explains {explained:.0%} of the variance on new graphs")
    return explained


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=12)
    parser.add_argument("--steps", type=int, default=400)
    main(**vars(parser.parse_args()))
