"""Keeps calls on DTensors out of compiled graphs. Only traced code imports this, and Dynamo."""

import torch

from attn_dispatch._runtime.dispatch import call

call_outside_graph = torch.compiler.disable(
    call,
    reason="attn_dispatch runs a call on DTensors between graphs, since its ranks vote on the "
    "host. Compile without fullgraph=True, or call it on each rank's `.to_local()`.",
)
