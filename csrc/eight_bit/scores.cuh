// A step's scores, which have yet to be multiplied by the factor of their row and half unit.
#pragma once

#include "eight_bit/key_stream.cuh"
#include "eight_bit/matmuls.cuh"
#include "hopper/padding.cuh"

namespace attn::eight_bit {

// As a rule they stay integers until they are weighed, where the exponentials leave time to convert
// them. Only padding and huge scores need floats before that.
struct Scores {
  static constexpr int kSize = IntegerSums<kStepKeys>::kSize, kPerHalfUnit = kSize / kStepHalves;

  IntegerSums<kStepKeys> sums;
  bool are_floats;  // Then `sums` holds their bits.
  float factors[kStepHalves][2];
  float tops[2];  // This thread's greatest scores.

  __device__ __forceinline__ void set_factors(const float (&query_scales)[2],
                                              const KeyScales* key_scales, int group) {
#pragma unroll
    for (int i = 0; i < 2 * kStepHalves; ++i) {
      // Never 0, whose product with padding's -inf would be NaN.
      factors[i / 2][i % 2] = fmaf(query_scales[i % 2], key_scales[i / 2].of_group[group], 1e-37f);
    }
  }

  // Hopper compares three integers at once, but only two floats.
  __device__ __forceinline__ void find_tops() {
    are_floats = false;
    find_tops_by([&](auto at) {
      const int some = __vimax3_s32(sums[at(0)], sums[at(1)], sums[at(2)]);
      const int more = __vimax3_s32(sums[at(3)], sums[at(4)], sums[at(5)]);
      return float(__vimax3_s32(some, more, max(sums[at(6)], sums[at(7)])));
    });
  }

  // Finds the tops again, if there is any padding.
  __device__ __forceinline__ void hide(uint32_t pads) {
    if (warp_agrees(pads == 0)) return;
    are_floats = true;
    Accumulator<kStepKeys> floats;
#pragma unroll
    for (int i = 0; i < kSize; ++i) floats.at[i] = unscaled<false>(i);
    hide_padding(floats, pads);
#pragma unroll
    for (int i = 0; i < kSize; ++i) sums.at[i] = __float_as_uint(floats.at[i]);
    find_tops_by([&](auto at) {
      float top = floats.at[at(0)];
#pragma unroll
      for (int i = 1; i < kGroupKeys; ++i) top = fmaxf(top, floats.at[at(i)]);
      return top;
    });
  }

  template <bool kFloats>
  __device__ float unscaled(int i) const {
    return kFloats ? __uint_as_float(sums.at[i]) : float(sums[i]);
  }
  __device__ float factor(int i) const {
    return factors[i / kPerHalfUnit][Accumulator<kStepKeys>::half_of(i)];
  }

  // Rounds each score as its row's top was rounded.
  __device__ __forceinline__ void apply_factors() {
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      const float score = are_floats ? unscaled<true>(i) : unscaled<false>(i);
      sums.at[i] = __float_as_uint(__fmul_rn(score, factor(i)));
    }
#pragma unroll
    for (int i = 0; i < 2 * kStepHalves; ++i) factors[i / 2][i % 2] = 1.f;
    are_floats = true;
  }

 private:
  // `top_of_group` gets a function from a key's number in the group to its register.
  template <class TopOfGroup>
  __device__ __forceinline__ void find_tops_by(TopOfGroup top_of_group) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      auto top = [&](int half_unit) {
        auto at = [&](int i) { return half_unit * kPerHalfUnit + i / 2 * 4 + 2 * half + i % 2; };
        return __fmul_rn(top_of_group(at), factors[half_unit][half]);
      };
      tops[half] = fmaxf(fmaxf(top(0), top(1)), fmaxf(top(2), top(3)));
    }
  }
};

}  // namespace attn::eight_bit
