// Online softmax, in base 2, over the two rows that a thread holds.
#pragma once

#include "hopper/exp2.cuh"
#include "hopper/tile.cuh"

namespace attn {

// Byte i of `pads` says how many columns at the start of half unit i are padding.
template <int kKeys>
__device__ __forceinline__ void hide_padding(Accumulator<kKeys>& scores, uint32_t pads) {
  if (warp_agrees(pads == 0)) return;
  constexpr int kValues = kHalfUnitTokens / 2;
#pragma unroll
  for (int half_unit = 0; half_unit < kKeys / kHalfUnitTokens; ++half_unit) {
    const int pad = pads >> 8 * half_unit & 0xff;
    if (pad == 0) continue;
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      if (scores.column_step(i) < pad - scores.column(0)) {
        scores.at[half_unit * kValues + i] = -INFINITY;
      }
    }
  }
}

// Scores are shifted by a value near their row's maximum, which moves only when a score passes it
// by a margin. Most steps then need neither an exchange between lanes nor a correction.
class OnlineSoftmax {
 public:
  // `scale` is positive and includes log2(e).
  __device__ explicit OnlineSoftmax(float scale) : scale_(scale) {}

  // Whether any row of the warp needs move_shift before these scores are exponentiated.
  template <int kKeys>
  __device__ __forceinline__ bool outgrown_by(const Accumulator<kKeys>& scores) {
    // Several short chains of comparisons, because their latency is what a step waits for.
    constexpr int kChains = 8;
    float tops[kChains];
#pragma unroll
    for (int i = 0; i < scores.kSize; ++i) {
      tops[i % kChains] = i < kChains ? scores.at[i] : fmaxf(tops[i % kChains], scores.at[i]);
    }
    bool outgrown = false;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float* top = tops + 2 * half;
      top_[half] = fmaxf(fmaxf(top[0], top[1]), fmaxf(top[4], top[5]));
      outgrown |= fmaf(top_[half], scale_, -shift_[half]) > kMargin;
    }
    return __any_sync(~0u, outgrown);
  }

  // Moves the shift up to the maximum, and corrects the sums of earlier steps for that.
  template <int kColumns>
  __device__ __forceinline__ void move_shift(Accumulator<kColumns>& out) {
    float corrections[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float top = fmaxf(top_[half], __shfl_xor_sync(~0u, top_[half], 1));
      top = fmaxf(top, __shfl_xor_sync(~0u, top, 2));
      const float shift = fmaxf(shift_[half], top * scale_);
      corrections[half] = fast_exp2(shift_[half] - shift);
      shift_[half] = shift;
      sum_[half] *= corrections[half];
    }
#pragma unroll
    for (int i = 0; i < out.kSize; ++i) out.at[i] *= corrections[out.half_of(i)];
  }

  // Turns scores into unnormalised weights.
  template <int kKeys>
  __device__ __forceinline__ void exponentiate(Accumulator<kKeys>& scores) {
#pragma unroll
    for (int i = 0; i < scores.kSize; ++i) {
      scores.at[i] = fast_exp2(fmaf(scores.at[i], scale_, -shift_[scores.half_of(i)]));
      sum_[scores.half_of(i)] += scores.at[i];
    }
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
  static constexpr float kMargin = 2.f;
  // Finite, so that scores of -inf give 0 and not NaN.
  static constexpr float kLowest = -3.4e38f;

  float scale_;
  float shift_[2] = {kLowest, kLowest}, sum_[2] = {0.f, 0.f}, top_[2];
};

}  // namespace attn
