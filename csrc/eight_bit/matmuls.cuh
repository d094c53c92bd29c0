// The 8-bit wgmma calls: int8 for the scores, and e4m3 for the product with the values.
#pragma once

#include "eight_bit/format.h"
#include "hopper/tile.cuh"

namespace attn::eight_bit {

constexpr int kMmaBytes = 32;

// A warpgroup's 64 x kColumns matrix of bytes: wgmma's left operand. In each 16 columns a thread
// has four neighbours, a register for each of its two rows.
template <int kColumns>
struct Bytes {
  static constexpr int kSize = kColumns / 8;
  uint32_t at[kSize];

  __device__ void pin() {
#pragma unroll
    for (int i = 0; i < kSize; ++i) cute::warpgroup_fence_operand(at[i]);
  }
};

// Laid out as an Accumulator is.
template <int kColumns>
struct IntegerSums {
  static constexpr int kSize = kColumns / 2;
  uint32_t at[kSize];

  __device__ int operator[](int i) const { return int(at[i]); }
  __device__ void pin() {
#pragma unroll
    for (int i = 0; i < kSize; ++i) cute::warpgroup_fence_operand(at[i]);
  }
};

// Of swizzled rows, `offset` bytes from `start`.
template <int kRowBytes>
__device__ __forceinline__ uint64_t descriptor(const void* start, int offset) {
  static_assert(kRowBytes == 128 || kRowBytes == 32);
  constexpr uint64_t kSwizzle = kRowBytes == 128 ? 1 : 3;
  constexpr uint64_t kEightRowStride = 8 * kRowBytes / 16;
  return kSwizzle << 62 | kEightRowStride << 32 |
         (shared_address(start) / 16 + (1 << 16) + offset / 16);
}

template <class Atom, class Sums, int kDepth, class Describe>
__device__ __forceinline__ void start_byte_matmul(Sums& sums, Into into, Bytes<kDepth>& a,
                                                  Describe describe) {
  a.pin();
  cute::warpgroup_arrive();
#pragma unroll
  for (int i = 0; i < kDepth / kMmaBytes; ++i) {
    detail::issue<Atom>(sums.at, into == Into::kAdd || i > 0,
                        std::make_index_sequence<Sums::kSize>(), a.at[4 * i], a.at[4 * i + 1],
                        a.at[4 * i + 2], a.at[4 * i + 3], describe(i));
  }
  cute::warpgroup_commit_batch();
}

__device__ __forceinline__ void start_scores(IntegerSums<128>& scores, Bytes<kHeadSize>& q,
                                             const KeyHalf* keys) {
  start_byte_matmul<detail::gmma::MMA_64x128x32_S32S8S8_RS_TN>(
      scores, Into::kOverwrite, q,
      [&](int i) { return descriptor<kHeadSize>(keys, i * kMmaBytes); });
}

__device__ __forceinline__ void start_values(Accumulator<kHeadSize>& sums, Into into,
                                             Bytes<128>& weights, const ValueHalf* values) {
  using Atom = detail::gmma::MMA_64x128x32_F32E4M3E4M3_RS_TN<>;
  sums.pin();
  start_byte_matmul<Atom>(sums, into, weights, [&](int i) {
    return descriptor<kHalfUnitTokens>(values, i * sizeof(*values));
  });
}

}  // namespace attn::eight_bit
