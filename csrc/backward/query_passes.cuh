// The light passes over the queries before and after the backward's main kernel.
#pragma once

#include "backward/query_sums.cuh"
#include "hopper/exp2.cuh"
#include "hopper/store.cuh"
#include "workspace.h"

namespace attn {

// Below this, rounding lifts a weight above 1 by far less than rounding it to 16 bits does.
constexpr float kHugeLse = 256.f;

// Both passes give one warpgroup to each unit of each head.
template <class Layout>
struct QueryPassParams {
  AttnCall call;
  Workspace workspace;
  Layout layout;

  __device__ int plane() const { return blockIdx.x / layout.units(); }
  __device__ int token(int row) const {
    return layout.token_at(blockIdx.x % layout.units() * kUnitTokens + row);
  }
  template <class T>
  __device__ T* row(const AttnTensor& tensor, int token) const {
    return row_of<T>(tensor, plane() / call.heads, plane() % call.heads, token);
  }
};

template <class T>
__device__ __forceinline__ float dot8(const T* a, const T* b) {
  struct alignas(16) Eight {
    T at[8];
  };
  const Eight x = *reinterpret_cast<const Eight*>(a), y = *reinterpret_cast<const Eight*>(b);
  float sum = 0.f;
#pragma unroll
  for (int i = 0; i < 8; ++i) sum = fmaf(float(x.at[i]), float(y.at[i]), sum);
  return sum;
}

// Fills RowStats, and clears the sums.
template <class T, int kHeadSize, class Layout>
__global__ void __launch_bounds__(kWarpgroupThreads)
    prepare_kernel(const __grid_constant__ QueryPassParams<Layout> params) {
  constexpr int kRowThreads = kHeadSize / 8, kRowsAtOnce = kWarpgroupThreads / kRowThreads;
  const AttnCall& call = params.call;
  const int column = threadIdx.x % kRowThreads * 8;
  __shared__ int tokens[kUnitTokens];
  __shared__ float dots[kUnitTokens];
  if (threadIdx.x < kUnitTokens) tokens[threadIdx.x] = params.token(threadIdx.x);
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kUnitTokens / kRowsAtOnce; ++i) {
    const int row = i * kRowsAtOnce + threadIdx.x / kRowThreads;
    const int token = smaller(tokens[row], call.queries - 1);
    float dot = dot8(params.template row<T>(call.out, token) + column,
                     params.template row<T>(call.grad_out, token) + column);
#pragma unroll
    for (int distance = 1; distance < kRowThreads; distance *= 2) {
      dot += __shfl_xor_sync(~0u, dot, distance);
    }
    if (column == 0) dots[row] = dot;
  }
  constexpr int kFours = kUnitTokens * kHeadSize / 4;
  float4* sums =
      reinterpret_cast<float4*>(params.workspace.grad_q_sums) + int64_t(blockIdx.x) * kFours;
#pragma unroll
  for (int i = 0; i < kFours; i += kWarpgroupThreads) sums[i + threadIdx.x] = {0.f, 0.f, 0.f, 0.f};
  __syncthreads();

  const int row = threadIdx.x;
  if (row >= kUnitTokens) return;
  const int token = tokens[row];
  const int64_t at = int64_t(params.plane()) * call.queries + token;
  const float lse = token < call.queries ? call.lse[at] : -INFINITY;
  const bool live = lse != -INFINITY;
  if (live && fabsf(lse) > kHugeLse) params.workspace.counters->huge_lse = 1;
  RowStats& stats = params.workspace.stats[blockIdx.x];
  stats.lse_log2[row] = live ? lse * kLog2E : INFINITY;
  stats.delta[row] = live ? dots[row] - (call.grad_lse ? call.grad_lse[at] : 0.f) : 0.f;
}

// Scales and rounds the sums into grad_q.
template <class T, int kHeadSize, class Sums, class Layout>
__global__ void __launch_bounds__(kWarpgroupThreads)
    finish_kernel(const __grid_constant__ QueryPassParams<Layout> params) {
  Accumulator<kHeadSize> sums;
  const Sums stored(params.workspace.grad_q_sums,
                    Sums::rows_of(blockIdx.x, Unit::of(0, kUnitTokens)), 0);
  stored.for_each(sums, [](const float4* source, float& a, float& b, float& c, float& d) {
    const float4 four = *source;
    a = four.x, b = four.y, c = four.z, d = four.w;
  });
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int token = params.token(sums.row(half));
    store_row(params.template row<T>(params.call.grad_q, token), token < params.call.queries, sums,
              half, params.call.scale);
  }
}

}  // namespace attn
