"""The benchmark: workloads, peers, bars, and the machinery that times them."""
