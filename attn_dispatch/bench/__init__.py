"""The benchmark: workloads, peers, bars, and the machinery that times them.

Internal: use it through `attn-dispatch bench`.
"""
