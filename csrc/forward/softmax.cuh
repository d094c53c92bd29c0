// Online softmax, in base 2, over the two rows that a thread holds.
#pragma once

#include "hopper/exp2.cuh"
#include "hopper/padding.cuh"

namespace attn {

// Scores are shifted by an earlier maximum of their row, which moves only when the weights grow too
// large. Most steps then need no search for a maximum, no exchange between lanes and no correction.
template <class T, int kKeys>
class OnlineSoftmax {
  using Scores = Accumulator<kKeys>;
  using Weights = Fragment<T, kKeys>;

 public:
  // `scale` is positive and includes log2(e).
  __device__ explicit OnlineSoftmax(float scale) : scale_(scale) {}

  // Makes unnormalised weights with the present shift. If that is too low for any row of the warp,
  // they do not count, and shift_and_weigh must follow.
  __device__ __forceinline__ bool try_weigh(const Scores& scores, Weights& weights) {
    const float2 sums = weigh(scores, weights);
    if (__any_sync(~0u, fmaxf(sums.x, sums.y) > kLargestSum)) return false;
    sum_[0] += sums.x, sum_[1] += sums.y;
    return true;
  }

  // First moves the shift up to the maximum, and corrects the sums of earlier steps for that.
  template <int kColumns>
  __device__ __forceinline__ void shift_and_weigh(const Scores& scores, Weights& weights,
                                                  Accumulator<kColumns>& out) {
    // Several short chains of comparisons, for their latency.
    constexpr int kChains = 8;
    float tops[kChains], corrections[2];
#pragma unroll
    for (int i = 0; i < scores.kSize; ++i) {
      tops[i % kChains] = i < kChains ? scores.at[i] : fmaxf(tops[i % kChains], scores.at[i]);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float* own = tops + 2 * half;
      float top = fmaxf(fmaxf(own[0], own[1]), fmaxf(own[4], own[5]));
      top = fmaxf(top, __shfl_xor_sync(~0u, top, 1));
      top = fmaxf(top, __shfl_xor_sync(~0u, top, 2));
      const float shift = fmaxf(shift_[half], top * scale_);
      corrections[half] = fast_exp2(shift_[half] - shift);
      shift_[half] = shift;
    }
#pragma unroll
    for (int i = 0; i < out.kSize; ++i) out.at[i] *= corrections[out.half_of(i)];
    const float2 sums = weigh(scores, weights);
    sum_[0] = fmaf(sum_[0], corrections[0], sums.x);
    sum_[1] = fmaf(sum_[1], corrections[1], sums.y);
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
  // Returns the sums of this thread's weights in its two rows.
  __device__ __forceinline__ float2 weigh(const Scores& scores, Weights& weights) const {
    float sums[2];
#pragma unroll
    for (int i = 0; i < weights.kSize; ++i) {
      const int half = i % 2;
      const float low = fast_exp2(fmaf(scores.at[2 * i], scale_, -shift_[half]));
      const float high = fast_exp2(fmaf(scores.at[2 * i + 1], scale_, -shift_[half]));
      sums[half] = i < 2 ? low + high : sums[half] + (low + high);
      weights.at[i] = pack<T>(low, high);
    }
    return {sums[0], sums[1]};
  }

  // Well within fp16's range.
  static constexpr float kLargestSum = 4096.f;
  // Finite, so that scores of -inf give 0 and not NaN.
  static constexpr float kLowest = -3.4e38f;

  float scale_;
  float shift_[2] = {kLowest, kLowest}, sum_[2] = {0.f, 0.f};
};

}  // namespace attn
