"""Other libraries' functions, under their own names and signatures, running on attn_dispatch.

Import the module for the library that you move from: `floydnet`, `torch_npu`, `fastvideo`,
`xformers` or `transformers`. Only the last needs its library installed.
"""
