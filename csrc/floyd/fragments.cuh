// A warp's matrices, as the 8x8 blocks that mma.sync takes. In each block a lane holds two
// neighbouring columns of one row.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <stdint.h>

#include <array>
#include <type_traits>

#include "hopper/unpack.cuh"

namespace attn::floyd {

constexpr int kBlock = 8;

// Counted, not read: ptxas would read threadIdx again at every use, and each read is slow.
__device__ __forceinline__ unsigned lane() {
  unsigned index;
  asm("{ .reg .b32 below; mov.b32 below, %lanemask_lt; popc.b32 %0, below; }" : "=r"(index));
  return index;
}
__device__ __forceinline__ int lane_row() { return lane() / 4; }
// Which of the four lanes that share a row.
__device__ __forceinline__ int lane_in_row() { return lane() % 4; }

template <class Combine>
__device__ __forceinline__ float across_row(float value, Combine combine) {
  value = combine(value, __shfl_xor_sync(~0u, value, 1));
  return combine(value, __shfl_xor_sync(~0u, value, 2));
}

__device__ __forceinline__ float row_sum(float value) {
  return across_row(value, [](float a, float b) { return a + b; });
}

__device__ __forceinline__ float row_max(float value) {
  return across_row(value, [](float a, float b) { return fmaxf(a, b); });
}

template <class T>
__device__ __forceinline__ uint32_t pack(float first, float second) {
  uint32_t word;
  if constexpr (std::is_same_v<T, half>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(second), "f"(first));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(second), "f"(first));
  }
  return word;
}

using attn::unpack;  // The overload for a row, below, would hide it.

__device__ __forceinline__ uint32_t transposed(uint32_t block) {
  uint32_t result;
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(result) : "r"(block));
  return result;
}

// Two blocks, one above the other, of fp32 sums or of 16-bit factors.
struct Sums {
  float2 upper, lower;
};
struct Factors {
  uint32_t upper, lower;
};

// mma.sync wants its left operand in adjacent registers, where a wide load does not put it. ptxas
// would copy it there anew for every use, unless the copy is arithmetic that it cannot see through.
// The grid has a depth of 1.
__device__ __forceinline__ Factors gathered(uint32_t upper, uint32_t lower) {
  return {upper * gridDim.z, lower * gridDim.z};
}
// The same for a last block with none below it. The lower sums are then of no use.
__device__ __forceinline__ Factors gathered(uint32_t upper) {
  return {upper * gridDim.z, upper + gridDim.z};
}

// sums += left0 . right0^T + left1 . right1^T
template <class T>
__device__ __forceinline__ void multiply(Sums& sums, Factors left0, uint32_t right0, Factors left1,
                                         uint32_t right1) {
#define ATTN_MMA(TYPE)                                                                          \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE                           \
               ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"                     \
               : "+f"(sums.upper.x), "+f"(sums.upper.y), "+f"(sums.lower.x), "+f"(sums.lower.y) \
               : "r"(left0.upper), "r"(left0.lower), "r"(left1.upper), "r"(left1.lower),        \
                 "r"(right0), "r"(right1))
  if constexpr (std::is_same_v<T, half>) {
    ATTN_MMA("f16");
  } else {
    ATTN_MMA("bf16");
  }
#undef ATTN_MMA
}

// sums += left . right^T
template <class T>
__device__ __forceinline__ void multiply(Sums& sums, Factors left, uint32_t right) {
#define ATTN_MMA(TYPE)                                                                          \
  asm volatile("mma.sync.aligned.m16n8k8.row.col.f32." TYPE "." TYPE                            \
               ".f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"                              \
               : "+f"(sums.upper.x), "+f"(sums.upper.y), "+f"(sums.lower.x), "+f"(sums.lower.y) \
               : "r"(left.upper), "r"(left.lower), "r"(right))
  if constexpr (std::is_same_v<T, half>) {
    ATTN_MMA("f16");
  } else {
    ATTN_MMA("bf16");
  }
#undef ATTN_MMA
}

// What a lane holds of one row of kBlocks blocks: in fp32, and packed into 16 bits.
template <int kBlocks>
using LaneRow = std::array<float, 2 * kBlocks>;
template <int kBlocks>
using PackedRow = std::array<uint32_t, kBlocks>;

template <class T, size_t kCount>
__device__ __forceinline__ PackedRow<kCount / 2> pack(const std::array<float, kCount>& row) {
  PackedRow<kCount / 2> words;
#pragma unroll
  for (int w = 0; w < kCount / 2; ++w) words[w] = pack<T>(row[2 * w], row[2 * w + 1]);
  return words;
}

template <class T, size_t kCount>
__device__ __forceinline__ LaneRow<kCount> unpack(const std::array<uint32_t, kCount>& words) {
  LaneRow<kCount> row;
#pragma unroll
  for (int w = 0; w < kCount; ++w) {
    row[2 * w] = unpack<T>(words[w]).x;
    row[2 * w + 1] = unpack<T>(words[w]).y;
  }
  return row;
}

// A square of kBlocks x kBlocks blocks in fp32.
template <int kBlocks>
struct Products {
  Sums sums[(kBlocks + 1) / 2][kBlocks] = {};

  __device__ __forceinline__ LaneRow<kBlocks> row(int block) const {
    LaneRow<kBlocks> values;
#pragma unroll
    for (int column = 0; column < kBlocks; ++column) {
      const Sums& both = sums[block / 2][column];
      values[2 * column] = block % 2 ? both.lower.x : both.upper.x;
      values[2 * column + 1] = block % 2 ? both.lower.y : both.upper.y;
    }
    return values;
  }
};

// The same in 16 bits.
template <int kBlocks>
struct Weights {
  PackedRow<kBlocks> blocks[kBlocks] = {};

  __device__ __forceinline__ Factors pair(int row, int column) const {
    const uint32_t upper = blocks[row][column];
    return row + 1 < kBlocks ? gathered(upper, blocks[row + 1][column]) : gathered(upper);
  }

  __device__ __forceinline__ Weights transpose() const {
    Weights result;
#pragma unroll
    for (int row = 0; row < kBlocks; ++row) {
#pragma unroll
      for (int column = 0; column < kBlocks; ++column) {
        result.blocks[column][row] = transposed(blocks[row][column]);
      }
    }
    return result;
  }
};

// Two numbers for each row. The four lanes of a row each keep those of every fourth block.
template <int kBlocks>
class RowPairs {
  float2 pairs[(kBlocks + 3) / 4] = {};

 public:
  __device__ __forceinline__ void set(int block, float2 pair) {
#pragma unroll
    for (int first = 0; first < kBlocks; first += 4) {
      if (block == first + lane_in_row()) pairs[first / 4] = pair;
    }
  }

  __device__ __forceinline__ float2 get(int block) const {
    const float2 pair = block < 4 ? pairs[0] : pairs[(kBlocks - 1) / 4];
    return {__shfl_sync(~0u, pair.x, block, 4), __shfl_sync(~0u, pair.y, block, 4)};
  }

  // Calls `use(row, pair)`. Rows past the last block come too.
  template <class Use>
  __device__ __forceinline__ void for_own_rows(Use use) {
#pragma unroll
    for (int first = 0; first < kBlocks; first += 4) {
      use((first + lane_in_row()) * kBlock + lane_row(), pairs[first / 4]);
    }
  }
};

}  // namespace attn::floyd
