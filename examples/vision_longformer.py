"""Vision Longformer's attention layer, which loads that model's weights, and its random shifts."""

import argparse
import itertools

import torch
from torch import Tensor, nn

import attn_dispatch as ad

MODES = {0: "chunk", 1: "exact", -1: "cyclic"}
"""By the model's `exact`."""
SHIFTS = [offset for offset in itertools.product((-1, 0, 1), repeat=2) if any(offset)]
"""The neighbours of the model's modes 1 to 8."""


def _learned(*shape: int) -> nn.Parameter:
    return nn.Parameter(0.02 * torch.randn(shape))


class LongformerAttention(nn.Module):
    """Takes `[B, nglo + nx*ny, C]`: one or more global tokens, then the image row by row.

    Options and parameters have their names in the model, with `rpe=True` and `qkv_bias=True`.
    """

    shifts: Tensor

    def __init__(
        self,
        width: int,
        heads: int,
        w: int = 7,
        nglo: int = 1,
        exact: int = 0,
        mode: int = 0,
        sharew: bool = True,
    ) -> None:
        super().__init__()
        self.heads, self.w, self.nglo, self.exact, self.mode = heads, w, nglo, exact, mode

        def projections() -> list[nn.Linear]:
            return [nn.Linear(width, outputs * width) for outputs in (1, 2, 1)]

        self.query, self.kv, self.proj = shared = projections()
        self.query_global, self.kv_global, self.proj_global = shared if sharew else projections()
        self.local_relative_position_bias_table = _learned((4 * w - 1) ** 2, heads)
        self.g2l_relative_position_bias = _learned(2, heads, nglo)
        self.g2g_relative_position_bias = _learned(heads, nglo, nglo)
        self.register_buffer("shifts", torch.tensor(SHIFTS), persistent=False)

    def neighbor(self) -> Tensor | tuple[int, int] | None:
        if self.mode > 0 and self.training:
            # Drawn on the device, so that one compiled graph or CUDA graph serves every shift.
            return self.shifts[torch.randint(len(SHIFTS), (1,), device=self.shifts.device)][0]
        return (0, 0) if self.mode == -1 else None

    def by_head(self, projected: Tensor, count: int) -> Tensor:
        return projected.unflatten(-1, (count, self.heads, -1)).permute(2, 0, 3, 1, 4)

    def forward(self, x: Tensor, nx: int, ny: int) -> Tensor:
        nglo, span = self.nglo, 4 * self.w - 1
        on_image, on_global = self.g2l_relative_position_bias
        (q,), (k, v) = self.by_head(self.query(x), 1), self.by_head(self.kv(x), 2)
        image = ad.call(
            "sliding_chunk_2d",
            q,
            k,
            v,
            grid=(nx, ny),
            window=self.w,
            mode=MODES[self.exact],
            num_global=nglo,
            rel_bias=self.local_relative_position_bias_table.T.unflatten(1, (span, span)),
            global_bias=on_global,
            neighbor=self.neighbor(),
        )[:, :, nglo:]
        # The global queries have biases of their own, so their few rows are dense.
        (q,) = self.by_head(self.query_global(x[:, :nglo]), 1)
        if self.kv_global is not self.kv:
            k, v = self.by_head(self.kv_global(x), 2)
        biases = self.g2g_relative_position_bias, on_image[..., None].expand(-1, -1, nx * ny)
        summary = nn.functional.scaled_dot_product_attention(
            q, k, v, torch.cat(biases, -1).to(q.dtype)
        )
        summary, image = (part.transpose(1, 2).flatten(2) for part in (summary, image))
        return torch.cat([self.proj_global(summary), self.proj(image)], 1)


def main(side: int, window: int, steps: int) -> list[float]:
    """Fits one layer to another: with random shifts, then for the last quarter with all chunks."""
    torch.manual_seed(0)
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    layer, teacher = (LongformerAttention(96, 3, window, mode=1).to(device) for _ in range(2))
    optimizer = torch.optim.Adam(layer.parameters(), 3e-3)
    x = torch.randn(2, 1 + side * side, 96, device=device)
    with torch.no_grad():
        target = teacher.eval()(x, side, side)
    losses = []
    for step in range(steps):
        layer.mode = 1 if step < 0.75 * steps else 0
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type != "cpu"):
            loss = nn.functional.mse_loss(layer(x, side, side), target)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        print(f"step {step}, {'a random' if layer.mode else 'every'} neighbour: loss {loss:.3g}")
    return losses


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=56)
    parser.add_argument("--window", type=int, default=7)
    parser.add_argument("--steps", type=int, default=12)
    main(**vars(parser.parse_args()))
