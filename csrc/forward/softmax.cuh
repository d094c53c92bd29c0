// Online softmax, in base 2, over the two rows that a thread holds.
#pragma once

#include "hopper/exp2.cuh"
#include "hopper/tile.cuh"

namespace attn {

// Hides the padding of a step's two key units, which is the first pads.x and pads.y columns.
template <int kKeys>
__device__ __forceinline__ void hide_padding(Accumulator<kKeys>& scores, int2 pads) {
#pragma unroll
  for (int unit = 0; unit < 2; ++unit) {
    const int pad = unit ? pads.y : pads.x;
    if (pad == 0) continue;
    const int ahead = pad - scores.column(0);
#pragma unroll
    for (int i = 0; i < kUnitTokens / 2; ++i) {
      if (scores.column_step(i) < ahead) scores.at[unit * kUnitTokens / 2 + i] = -INFINITY;
    }
  }
}

class OnlineSoftmax {
 public:
  // `scale` is positive and includes log2(e).
  __device__ explicit OnlineSoftmax(float scale) : scale_(scale) {}

  // Turns scores into unnormalised probabilities.
  template <int kKeys>
  __device__ __forceinline__ void exponentiate(Accumulator<kKeys>& scores) {
    float top[2] = {scores.at[0], scores.at[2]};
#pragma unroll
    for (int i = 0; i < scores.kSize; ++i) {
      top[scores.half_of(i)] = fmaxf(top[scores.half_of(i)], scores.at[i]);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      top[half] = fmaxf(top[half], __shfl_xor_sync(~0u, top[half], 1));
      top[half] = fmaxf(top[half], __shfl_xor_sync(~0u, top[half], 2)) * scale_;
      const float shift = top[half] > shift_[half] + kSlack ? top[half] : shift_[half];
      correction_[half] = fast_exp2(shift_[half] - shift);
      shift_[half] = shift;
      sum_[half] *= correction_[half];
    }
#pragma unroll
    for (int i = 0; i < scores.kSize; ++i) {
      scores.at[i] = fast_exp2(fmaf(scores.at[i], scale_, -shift_[scores.half_of(i)]));
      sum_[scores.half_of(i)] += scores.at[i];
    }
  }

  __device__ __forceinline__ bool shift_moved() const {
    return __any_sync(~0u, correction_[0] != 1.f || correction_[1] != 1.f);
  }

  // Brings the sums of earlier steps to the latest shift.
  template <int kColumns>
  __device__ __forceinline__ void correct(Accumulator<kColumns>& out) const {
#pragma unroll
    for (int i = 0; i < out.kSize; ++i) out.at[i] *= correction_[out.half_of(i)];
  }

  struct Total {
    float reciprocal, lse;
  };

  __device__ __forceinline__ Total total(int half) const {
    float sum = sum_[half] + __shfl_xor_sync(~0u, sum_[half], 1);
    sum += __shfl_xor_sync(~0u, sum, 2);
    if (sum == 0.f) return {0.f, -INFINITY};
    return {__fdividef(1.f, sum), (shift_[half] + __log2f(sum)) * kLn2};
  }

 private:
  // The shift may trail the row's maximum by this much, which spares most steps the correction.
  static constexpr float kSlack = 2.f;
  // Finite, so that scores of -inf give 0 and not NaN.
  static constexpr float kLowest = -3.4e38f;

  float scale_;
  float shift_[2] = {kLowest, kLowest}, sum_[2] = {0.f, 0.f}, correction_[2];
};

}  // namespace attn
