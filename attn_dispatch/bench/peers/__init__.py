"""Other libraries' kernels for the same ops. Each is imported only when it is run."""

from __future__ import annotations

from attn_dispatch.bench.peers import (
    cudnn,
    fa4,
    fastvideo,
    flex,
    floydnet,
    sdpa,
    sixteen_bits,
    xformers,
)
from attn_dispatch.bench.peers.base import Peer

PEERS: dict[tuple[str, str], Peer] = {
    (peer.op, peer.name): peer
    for module in (floydnet, fastvideo, flex, xformers, sdpa, cudnn, fa4, sixteen_bits)
    for peer in module.PEERS
}
"""Every peer, by op and name."""

PACKAGES = ("floydnet", "fastvideo-kernel", "xformers", "nvidia-cudnn-frontend", "flash-attn-4")
