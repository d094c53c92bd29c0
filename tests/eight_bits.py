"""8-bit attention in plain PyTorch, as a third party might plug it in. Subclasses get it wrong."""

import dataclasses
import math

import torch
from torch.nn.functional import pad

from attn_dispatch.plugin import BlockSparseArgs, Kernel, Quantization, Target, schedules

E4M3 = torch.float8_e4m3fn
TOP = torch.finfo(E4M3).max
RULE = Quantization(
    queries_and_keys=torch.int8,
    weights=E4M3,
    values=E4M3,
    centers_keys=True,
    centers_values=True,
    largest_weight=256,
)
OPTIONS = {
    "block_sparse": {"kv_block_sizes", "block_size", "return_lse"},
    "sliding_tile": {"text_len", "text_first", "return_lse"},
}


@dataclasses.dataclass
class Emulation:
    key_group: int = 64
    """How many keys share a scale."""
    sampled: int = 1
    """The means come from one valid key in this many."""
    centers_values: bool = True
    largest_weight: float = 256
    sums_rounded_weights: bool = False
    step: int = 128
    levels: int = 127

    def kernel(self, op, **changes):
        fields = {
            "op": op,
            "direction": "forward",
            "run": self.forward,
            "rank": 10,
            "targets": [Target()],
            "dtypes": (torch.float16, torch.bfloat16),
            "options": OPTIONS[op],
            "permission": "allow_8bit",
            "error_rule": dataclasses.replace(
                RULE, centers_values=self.centers_values, largest_weight=self.largest_weight
            ),
        }
        return Kernel(**fields | changes)

    def valid_keys(self, args):
        """`[B or 1,1,keys,1]`."""
        if isinstance(args, BlockSparseArgs):
            args = args._replace(block_mask=torch.ones_like(args.block_mask[:1, :1]))
        else:
            args = args._replace(window=(args.tile_counts,))
        return schedules.visible(args, torch.zeros(1, dtype=torch.long, device=args.q.device)).mT

    def mean(self, tokens, valid):
        taken = valid & ((valid.cumsum(2) - 1) % self.sampled == 0)
        return tokens.where(taken, 0).sum(2, keepdim=True) / taken.sum(2, keepdim=True).clamp(min=1)

    def scale(self, largest, top):
        return torch.where(largest > 0, largest / top, 1)

    def to_int8(self, tokens, largest):
        scale = self.scale(largest, self.levels)
        return (tokens / scale).round() * scale

    def to_e4m3(self, numbers):
        return numbers.clamp(-TOP, TOP).to(E4M3).float()

    def queries(self, q):
        return self.to_int8(q, q.abs().amax(3, keepdim=True))

    def largest_keys(self, k, valid):
        largest = pad(k.where(valid, 0).abs().amax(3), (0, -k.shape[2] % self.key_group))
        largest = largest.unflatten(2, (-1, self.key_group)).amax(3)
        return largest.repeat_interleave(self.key_group, 2)[:, :, : k.shape[2], None]

    def keys(self, k, valid):
        return self.to_int8(k.where(valid, 0), self.largest_keys(k, valid))

    def largest_values(self, v, valid):
        return v.where(valid, 0).abs().amax(2, keepdim=True)

    def values(self, v, valid):
        scale = self.scale(self.largest_values(v, valid), TOP)
        return self.to_e4m3(v.where(valid, 0) / scale) * scale

    def weights(self, weights):
        return self.to_e4m3(weights * self.largest_weight) / self.largest_weight

    def visible(self, args, rows):
        return schedules.visible(args, rows)

    def restored_lse(self, lse, shift):
        return lse + shift

    def restored_out(self, out, v_mean, total):
        return torch.where(total > 0, out + v_mean, 0)

    def attend(self, scores, v):
        """The sums over weights that are relative to the running maximum, and the last maximum."""
        steps = pad(scores, (0, -scores.shape[3] % self.step), value=-math.inf)
        steps = steps.unflatten(3, (-1, self.step))
        peaks = steps.amax(4, keepdim=True).cummax(3).values.clamp(min=-3e38)
        weights, rescale = (steps - peaks).exp(), (peaks - peaks[..., -1:, :]).exp()
        rounded = self.weights(weights) * rescale
        summed = rounded if self.sums_rounded_weights else weights * rescale
        total = summed.sum((3, 4))[..., None]
        return rounded.flatten(3)[..., : v.shape[2]] @ v, total, peaks[..., -1, :]

    def forward(self, problem, args, result):
        q, k, v = (tensor.float() for tensor in args[:3])
        valid = self.valid_keys(args)
        k_mean = self.mean(k, valid)
        v_mean = self.mean(v, valid) if self.centers_values else torch.zeros_like(k_mean)
        k, v, k_mean, v_mean = (
            tensor.repeat_interleave(q.shape[1] // k.shape[1], 1)
            for tensor in (
                self.keys(k - k_mean, valid),
                self.values(v - v_mean, valid),
                k_mean,
                v_mean,
            )
        )
        height = max(1, 2**22 // (q.shape[0] * q.shape[1] * k.shape[2]))
        for rows in torch.arange(q.shape[2], device=q.device).split(height):
            scores = self.queries(q[:, :, rows]) @ k.mT * args.scale
            scores.masked_fill_(~self.visible(args, rows), -math.inf)
            sums, total, peak = self.attend(scores, v)
            out = self.restored_out(sums / total, v_mean, total)
            lse = self.restored_lse(peak + total.log(), q[:, :, rows] @ k_mean.mT * args.scale)
            result.out[:, :, rows], result.lse[:, :, rows] = out.to(args.q.dtype), lse[..., 0]
