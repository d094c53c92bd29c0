#!/usr/bin/env bash
# Redraws the pictures of docs/ops.md.
set -euo pipefail
cd "$(dirname "$0")"

masks=$(mktemp -d)
trap 'rm -r "$masks"' EXIT
python - "$masks" <<'PYTHON'
import sys, torch
torch.manual_seed(0)
torch.save((torch.rand(1, 12, 12) < 0.2) | torch.eye(12).bool(), f"{sys.argv[1]}/blocks")
real = torch.arange(12) < 10
torch.save(real[:, None, None] & real, f"{sys.argv[1]}/padding")
PYTHON

show() { python -m attn_dispatch show "$@" -o "$1.png"; }
show floyd q=1x1x12x12x64 "mask=@$masks/padding"
show block_sparse "block_mask=@$masks/blocks" 'kv_block_sizes=[64,64,64,32,64,64,64,16,64,64,64,32]'
show sliding_tile canvas=18x48x80 tile=6x8x8 window=1x3x5 order=tile
show sliding_chunk_2d grid=28x28 window=4 num_global=1
show split_k q=1x1x8x64 k=1x1x64x64 'kv_starts=[6]' 'kv_lens=[50]'
