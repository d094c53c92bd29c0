"""The built-in ops: one module each, with its arguments, validation and dense reference.

Internal: what plugins need is in `attn_dispatch.plugin`.
"""
