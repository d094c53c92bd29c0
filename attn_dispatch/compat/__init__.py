"""Other libraries' functions, under their own names and signatures, running on attn_dispatch.

Import the module for the library that you move from: `floydnet`, `torch_npu`, `fastvideo`,
`xformers`, `transformers` or `diffusers`. Only the last two need their library installed.
"""
