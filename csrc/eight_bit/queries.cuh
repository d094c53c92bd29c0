// A consumer quantises its own queries, each row with its own scale, into its registers.
#pragma once

#include "eight_bit/matmuls.cuh"
#include "eight_bit/numbers.cuh"
#include "hopper/exp2.cuh"

namespace attn::eight_bit {

struct Queries {
  Bytes<kHeadSize> bytes;
  // For a thread's two rows. The scale includes the softmax's and log2(e), and is not negative.
  float scales[2];
  float mean_scores[2];  // The score with the keys' mean, which all others are short of.

  template <class T>
  __device__ __forceinline__ void load(const Tile<kUnitTokens, kHeadSize>& tile,
                                       const float* key_mean, float softmax_scale) {
    constexpr int kQuads = kHeadSize / 16;
    const int first = lane_index() % 4 * 4;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = Accumulator<kHeadSize>::row(half);
      float x[kQuads][4], range = kLeastRange, dot = 0.f;
#pragma unroll
      for (int i = 0; i < kQuads; ++i) {
        const int column = 16 * i + first;
        const uint2 bits =
            *reinterpret_cast<const uint2*>(tile.bytes + tile.offset(row, column) + column % 8 * 2);
        const float2 low = unpack<T>(bits.x), high = unpack<T>(bits.y);
        const float4 mean = __ldg(reinterpret_cast<const float4*>(key_mean + column));
        x[i][0] = low.x, x[i][1] = low.y, x[i][2] = high.x, x[i][3] = high.y;
        dot += low.x * mean.x + low.y * mean.y + high.x * mean.z + high.y * mean.w;
        range = at_least(range, at_least(at_least(fabsf(low.x), fabsf(low.y)),
                                         at_least(fabsf(high.x), fabsf(high.y))));
      }
#pragma unroll
      for (int distance = 1; distance <= 2; distance *= 2) {
        range = at_least(range, __shfl_xor_sync(~0u, range, distance));
        dot += __shfl_xor_sync(~0u, dot, distance);
      }
      const float factor = copysignf(kLargestInt8 * fast_inverse(range), softmax_scale);
#pragma unroll
      for (int i = 0; i < kQuads; ++i) bytes.at[2 * i + half] = pack_int8(x[i], factor);
      scales[half] =
          isfinite(range) ? range * (fabsf(softmax_scale) * (kLog2E / kLargestInt8)) : NAN;
      mean_scores[half] = dot * softmax_scale;
    }
  }
};

}  // namespace attn::eight_bit
