// Writes an accumulator to global memory in 16 bits.
#pragma once

#include <cutlass/arch/memory.h>

#include "api.h"
#include "hopper/tile.cuh"

namespace attn {

template <class T>
__device__ __forceinline__ T* row_of(const AttnTensor& tensor, int batch, int head, int token) {
  return static_cast<T*>(tensor.data) + batch * tensor.batch_stride + head * tensor.head_stride +
         token * tensor.token_stride;
}

// Transposes 4 x 4 values held by four neighbouring lanes.
__device__ __forceinline__ void transpose_quad(uint32_t (&values)[4]) {
#pragma unroll
  for (int distance = 1; distance <= 2; distance *= 2) {
    const bool upper = lane_index() & distance;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (i & distance) continue;
      const uint32_t got = __shfl_xor_sync(~0u, upper ? values[i] : values[i + distance], distance);
      values[i] = upper ? got : values[i];
      values[i + distance] = upper ? values[i + distance] : got;
    }
  }
}

// Writes `factor` times one of this thread's two rows, in whole sectors, if it exists. The
// whole warp calls it.
template <class T, int kColumns, auto kPack = pack<T>>
__device__ __forceinline__ void store_row(T* row, bool exists, const Accumulator<kColumns>& sums,
                                          int half, float factor) {
#pragma unroll
  for (int column = 0; column < kColumns; column += 32) {
    uint32_t pairs[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float* pair = sums.at + column / 2 + 4 * i + 2 * half;
      pairs[i] = kPack(pair[0] * factor, pair[1] * factor);
    }
    transpose_quad(pairs);
    cutlass::arch::global_store<uint4, sizeof(uint4)>({pairs[0], pairs[1], pairs[2], pairs[3]},
                                                      row + column + lane_index() % 4 * 8, exists);
  }
}

}  // namespace attn
