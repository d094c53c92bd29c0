"""Attention over several devices: pass DTensors to `attn_dispatch.call`.

Their placements say how the work is split.
"""

from attn_dispatch.distributed._agreement import unchecked

__all__ = ["unchecked"]
