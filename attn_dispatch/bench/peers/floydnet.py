"""FloydNet's own `pivotal_attention`, eager and compiled."""

from __future__ import annotations

from functools import partial

from attn_dispatch.bench.peers.base import DeclinedError, Peer, Runner, compiled
from attn_dispatch.plugin import FloydArgs


def _prepare(args: FloydArgs, *, compile_it: bool) -> Runner:
    from floydnet import pivotal_attention

    attention = compiled(pivotal_attention) if compile_it else pivotal_attention
    tensors = (args.q, args.k_ij, args.k_jk, args.v_ij, args.v_jk)
    attend = partial(attention, *tensors, dropout=args.dropout_p, scale=args.scale)
    if args.lengths is not None or (args.mask is not None and args.bias is not None):
        raise DeclinedError("it takes no lengths, and a mask or a bias but not both")
    if args.mask is None:
        return Runner(partial(attend, attn_mask=args.bias))
    # There True hides a pivot, and a row that is all hidden gives a mean instead of 0.
    hidden, has_pivots = ~args.mask, args.mask.any(-1, keepdim=True)
    return Runner(lambda: attend(attn_mask=hidden) * has_pivots)


PEERS = (
    Peer("floydnet", "floyd", partial(_prepare, compile_it=False), devices=("cuda", "cpu")),
    Peer("floydnet-compiled", "floyd", partial(_prepare, compile_it=True), compiles=True),
)
