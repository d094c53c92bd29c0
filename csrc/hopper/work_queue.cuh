// Hands work to persistent thread blocks in order, as they come free.
#pragma once

#include "hopper/barrier.cuh"

namespace attn {

struct Work {
  int batch, head, pair;
};

// Items go head by head, so that the running blocks visit the same tensors and find them in L2.
struct WorkQueue {
  int* taken;  // Zero at launch.
  int items, heads, pairs;

  WorkQueue(int* taken, int batch, int heads, int pairs)
      : taken(taken), items(batch * heads * pairs), heads(heads), pairs(pairs) {}

  // Calls `serve` for each item that this block gets. One whole warp calls it.
  template <class Serve>
  __device__ __forceinline__ void for_each(Serve serve) const {
    for (uint32_t item = blockIdx.x; item < items;) {
      const uint32_t plane = item / pairs;
      serve(Work{int(plane / heads), int(plane % heads), int(item % pairs)});
      item = gridDim.x + uniform(lane_index() == 0 ? atomicAdd(taken, 1) : 0);
    }
  }
};

}  // namespace attn
