// What happens to the scores of row i between the products and the softmax, and dropout.
// A lane has one k in each block of rows, and for each k two pivots in each block of columns.
#pragma once

#include <math_constants.h>

#include "floyd/graph.cuh"

namespace attn::floyd {

// Keeps an option's code out of the way of calls without it.
__device__ __forceinline__ bool rarely(bool condition) {
  return __builtin_expect(condition, false);
}

// How far the lane's n-th pivot is from its first.
constexpr __device__ int pivot_offset(int n) { return n / 2 * kBlock + n % 2; }
__device__ __forceinline__ int first_pivot() { return 2 * lane_in_row(); }

// Calls `use(n, value)` for each of the lane's pivots. Padding repeats the last real value.
template <class Value, int kBlocks, class Use>
__device__ __forceinline__ void read_pivots(const Graph& graph, const AttnScoreTerm& term, int k,
                                            Use use) {
  const int64_t* strides = term.strides;
  const Value* plane =
      static_cast<const Value*>(term.data) + graph.batch * strides[0] + graph.head * strides[1];
  char* row = reinterpret_cast<char*>(const_cast<Value*>(plane));
  row = advanced(row, graph.row(), strides[2] * sizeof(Value));
  row = advanced(row, min(k, graph.columns - 1), strides[3] * sizeof(Value));
  Value values[2 * kBlocks];
#pragma unroll
  for (int n = 0; n < 2 * kBlocks; ++n) {
    const int j = min(first_pivot() + pivot_offset(n), graph.pivots - 1);
    values[n] = __ldg(reinterpret_cast<Value*>(advanced(row, j, strides[4] * sizeof(Value))));
  }
#pragma unroll
  for (int n = 0; n < 2 * kBlocks; ++n) use(n, values[n]);
}

// Which pivots exist and pass the mask. It is read early, and kept as one bit for each score.
template <int kBlocks>
class Visibility {
  static constexpr int kWords = (kBlocks + 1) / 2;
  uint32_t bits[kWords];

  static __device__ __forceinline__ uint32_t of_row(const Graph& graph, int k) {
    uint32_t seen = 0;
    read_pivots<uint8_t, kBlocks>(graph, graph.call.mask, k, [&](int n, uint8_t value) {
      seen |= min(uint32_t(value), 1u) << n;
    });
    return seen;
  }

 public:
  __device__ __forceinline__ explicit Visibility(const Graph& graph) {
    const AttnScoreTerm& mask = graph.call.mask;
    const int left = max(graph.pivots - first_pivot(), 0);
    uint32_t shared = (1u << (left / kBlock * 2 + min(left % kBlock, 2))) - 1;
    if (rarely(mask.data && !mask.strides[3])) shared &= of_row(graph, 0);
#pragma unroll
    for (uint32_t& word : bits) word = shared | shared << 16;
    if (rarely(mask.data && mask.strides[3])) {
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        bits[block / 2] &=
            ~((of_row(graph, block * kBlock + lane_row()) ^ 0xffff) << block % 2 * 16);
      }
    }
  }

  // Those of the next block of rows, with the lane's n-th pivot in bit n.
  __device__ __forceinline__ uint32_t next() {
    const uint32_t seen = bits[0];
#pragma unroll
    for (int w = 0; w < kWords; ++w) {
      bits[w] = __funnelshift_r(bits[w], w + 1 < kWords ? bits[w + 1] : 0, 16);
    }
    return seen;
  }
};

// From the sums of products to what the softmax takes. `on_slope(n, slope)` hears the softcap's
// derivative, if there is a softcap.
template <int kBlocks, class OnSlope>
__device__ __forceinline__ void finish_scores(const Graph& graph, uint32_t seen, int block,
                                              LaneRow<kBlocks>& scores, OnSlope on_slope) {
  const AttnFloydCall& call = graph.call;
  // Never fused with what follows, so that the backward rounds as the forward did.
#pragma unroll
  for (float& score : scores) score = __fmul_rn(score, call.scale);
  if (rarely(call.softcap)) {
    const float inverse = __frcp_rn(call.softcap);
#pragma unroll
    for (int n = 0; n < 2 * kBlocks; ++n) {
      const float ratio = tanhf(scores[n] * inverse);
      scores[n] = __fmul_rn(ratio, call.softcap);
      on_slope(n, 1 - ratio * ratio);
    }
  }
  if (rarely(call.bias.data)) {
    read_pivots<float, kBlocks>(graph, call.bias, block * kBlock + lane_row(),
                                [&](int n, float bias) { scores[n] += bias; });
  }
#pragma unroll
  for (int n = 0; n < 2 * kBlocks; ++n) {
    if (!(seen >> n & 1)) scores[n] = -CUDART_INF_F;
  }
}

// The pattern of attn_dispatch/dropout.py.
class Dropout {
  static constexpr uint32_t kPivotStep = 0x9E3779B9;
  const AttnFloydCall& call;
  uint32_t state = 0;

  static __device__ __forceinline__ uint32_t mix(uint32_t x) {
    x = (x ^ x >> 16) * 0x7FEB352D;
    x = (x ^ x >> 15) * 0x846CA68B;
    return x ^ x >> 16;
  }

 public:
  __device__ __forceinline__ explicit Dropout(const Graph& graph) : call(graph.call) {
    if (!active()) return;
    const uint64_t seed = *call.seed;
    state = mix(mix(uint32_t(seed) + graph.batch) ^ uint32_t(seed >> 32));
    state = mix(mix(state + graph.head) + graph.node);
  }

  __device__ __forceinline__ bool active() const { return rarely(call.seed); }

  // Calls `use(n, kept)` for each of the lane's pivots in a block of rows.
  template <int kBlocks, class Use>
  __device__ __forceinline__ void draw(int block, Use use) const {
    const uint32_t row = mix(state + block * kBlock + lane_row());
#pragma unroll
    for (int n = 0; n < 2 * kBlocks; ++n) {
      use(n, mix(row ^ uint32_t(first_pivot() + pivot_offset(n)) * kPivotStep) >= call.drop_below);
    }
  }
};

}  // namespace attn::floyd
