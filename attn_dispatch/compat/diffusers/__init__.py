"""Sparse self-attention for stock diffusers transformers."""

from attn_dispatch.compat.diffusers._calibrate import calibrate
from attn_dispatch.compat.diffusers._schedule import Schedule
from attn_dispatch.compat.diffusers._sparsify import Handle, LayerReport, sparsify

__all__ = ["Handle", "LayerReport", "Schedule", "calibrate", "sparsify"]
