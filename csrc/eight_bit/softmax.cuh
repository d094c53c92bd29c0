// Online softmax from integer scores to e4m3 weights, in base 2, over a thread's two rows.
#pragma once

#include "eight_bit/numbers.cuh"
#include "eight_bit/scores.cuh"
#include "hopper/exp2.cuh"

namespace attn::eight_bit {

// e4m3 has few exponents, so a row's top weight is kept near the largest: at 256 when the shift
// moves, which it does only when a weight would pass 448.
class OnlineSoftmax {
 public:
  // For this thread.
  __device__ __forceinline__ bool must_shift(const Scores& scores) const {
    return fmaxf(scores.tops[0] - shift_[0], scores.tops[1] - shift_[1]) > allowed_;
  }

  __device__ __forceinline__ void shift(Scores& scores, Totals& totals) {
    if (!__any_sync(~0u, must_shift(scores))) return;
    float corrections[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float top = fmaxf(scores.tops[half], __shfl_xor_sync(~0u, scores.tops[half], 1));
      top = fmaxf(top, __shfl_xor_sync(~0u, top, 2));
      const float shift = fmaxf(shift_[half], __fadd_ru(top, -kTopExponent));
      corrections[half] = fast_exp2(shift_[half] - shift);
      shift_[half] = shift;
      sum_[half] *= corrections[half];
    }
    totals.multiply(corrections);
    const bool huge = __any_sync(~0u, fmaxf(fabsf(shift_[0]), fabsf(shift_[1])) > kHugeShift);
    if (huge) scores.apply_factors();
    allowed_ = huge ? -INFINITY : kLargestExponent;
  }

  template <bool kFloats>
  __device__ __forceinline__ void weigh(const Scores& scores, Bytes<kStepKeys>& weights) {
    float shifts[2] = {shift_[0], shift_[1]};
#pragma unroll
    for (int i = 0; i < weights.kSize; ++i) {
      const int half = i % 2, first = i / 2 * 8 + 2 * half;
      auto weight = [&](int at) {
        return fast_exp2(fmaf(scores.unscaled<kFloats>(at), scores.factor(at), -shifts[half]));
      };
      const float a = weight(first), b = weight(first + 1);
      const float c = weight(first + 4), d = weight(first + 5);
      // No change, but it keeps ptxas from doing all conversions before the first exponential.
      shifts[half] = fmaf(a, 0.f, shifts[half]);
      sum_[half] += (a + b) + (c + d);
      weights.at[i] = pack_e4m3(a, b, c, d);
    }
  }

  struct Total {
    float reciprocal, lse;
  };

  // Of a row that saw a key.
  __device__ __forceinline__ Total total(int half) const {
    float sum = sum_[half] + __shfl_xor_sync(~0u, sum_[half], 1);
    sum += __shfl_xor_sync(~0u, sum, 2);
    return {fast_inverse(sum), (shift_[half] + __log2f(sum)) * kLn2};
  }

 private:
  static constexpr float kTopExponent = 8.f, kLargestExponent = 8.8f;
  // Beyond this, an fma and a rounded top disagree by enough to matter.
  static constexpr float kHugeShift = 65536.f;
  static constexpr float kLowest = -3.4e38f;

  float shift_[2] = {kLowest, kLowest}, sum_[2] = {0.f, 0.f};
  float allowed_ = kLargestExponent;
};

}  // namespace attn::eight_bit
