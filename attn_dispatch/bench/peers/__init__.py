"""Other libraries' kernels for the same ops. Each is imported only when it is run."""

from __future__ import annotations

from attn_dispatch.bench.peers import fastvideo, flex, floydnet, sdpa, xformers
from attn_dispatch.bench.peers.base import Peer

PEERS: dict[tuple[str, str], Peer] = {
    (peer.op, peer.name): peer
    for module in (floydnet, fastvideo, flex, xformers, sdpa)
    for peer in module.PEERS
}
"""Every peer, by op and name."""

PACKAGES = ("floydnet", "fastvideo-kernel", "xformers")
