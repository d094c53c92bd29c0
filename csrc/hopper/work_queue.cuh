// Hands work to persistent thread blocks in order, as they come free.
#pragma once

#include "hopper/barrier.cuh"

namespace attn {

struct Work {
  int batch, head, pair;
};

// Items go head by head, so that the running blocks visit the same tensors and find them in L2.
struct WorkQueue {
  uint32_t* taken;  // Zero at launch.
  int items, heads, pairs;

  WorkQueue(uint32_t* taken, int batch, int heads, int pairs)
      : taken(taken), items(batch * heads * pairs), heads(heads), pairs(pairs) {}

  // Calls `serve` for each item that this block gets. The block's first kWarps warps call it.
  template <int kWarps, class Serve>
  __device__ __forceinline__ void for_each(uint32_t (&mailbox)[2], Serve serve) const {
    uint32_t item = blockIdx.x;
    for (int turn = 0; warp_agrees(item < items); turn ^= 1) {
      const uint32_t plane = item / pairs;
      serve(Work{int(plane / heads), int(plane % heads), int(item % pairs)});
      if (threadIdx.x == 0) mailbox[turn] = gridDim.x + atomicAdd(taken, 1);
      cutlass::arch::NamedBarrier::sync(32 * kWarps, kQueueBarrier);
      item = uniform(mailbox[turn]);
    }
  }
};

}  // namespace attn
