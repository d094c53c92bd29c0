// The sums of weighted values. An e4m3 wgmma keeps only about 14 bits of its sums and cuts off the
// rest, so every few steps they move to true floats in shared memory, and it starts again from 0.
#pragma once

#include "eight_bit/format.h"
#include "hopper/tile.cuh"

namespace attn::eight_bit {

struct TotalsStorage {
  float4 quads[Accumulator<kHeadSize>::kSize / 4][kWarpgroupThreads];
};

class Totals {
 public:
  Accumulator<kHeadSize> recent;

  __device__ explicit Totals(TotalsStorage& storage) : storage_(storage) { recent.clear(); }

  // What the product of step `step` does with `recent`.
  static __device__ Into into(int step) {
    return step % kStepsBetweenMoves ? Into::kAdd : Into::kOverwrite;
  }

  static __device__ bool moves_after(int step) { return into(step + 1) == Into::kOverwrite; }

  __device__ __forceinline__ void move(int step) {
    collect(step);
#pragma unroll
    for (int i = 0; i < recent.kSize; i += 4) {
      quad(i) = {recent.at[i], recent.at[i + 1], recent.at[i + 2], recent.at[i + 3]};
    }
    owed_[0] = owed_[1] = 1.f;
  }

  // Makes `recent` the sums of all steps up to this one.
  __device__ __forceinline__ void collect(int step) {
    if (step < kStepsBetweenMoves) return;
#pragma unroll
    for (int i = 0; i < recent.kSize; i += 4) {
      const float4 old = quad(i);
      const float olds[] = {old.x, old.y, old.z, old.w};
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        recent.at[i + j] = fmaf(olds[j], owed_[recent.half_of(j)], recent.at[i + j]);
      }
    }
  }

  __device__ __forceinline__ void multiply(const float (&factors)[2]) {
#pragma unroll
    for (int i = 0; i < recent.kSize; ++i) recent.at[i] *= factors[recent.half_of(i)];
    owed_[0] *= factors[0], owed_[1] *= factors[1];
  }

 private:
  static constexpr uint32_t kStepsBetweenMoves = 16;

  __device__ float4& quad(int i) { return storage_.quads[i / 4][threadIdx.x % kWarpgroupThreads]; }

  TotalsStorage& storage_;
  float owed_[2] = {1.f, 1.f};  // By which the stored sums have yet to be multiplied.
};

}  // namespace attn::eight_bit
