// The light passes over the queries before and after the backward's main kernel, and the fp32 sums
// of grad_q that lie between them.
#pragma once

#include "hopper/exp2.cuh"
#include "hopper/store.cuh"
#include "schedule/token_layout.h"
#include "workspace.h"

namespace attn {

// A unit's sums lie in the order of an Accumulator's registers, so that a warp's accesses to them
// are contiguous. These are this thread's four values of the eight columns from `column` on.
template <int kHeadSize>
__device__ __forceinline__ float4* sums_at(float* sums, int64_t unit, int column) {
  return reinterpret_cast<float4*>(sums + unit * kUnitTokens * kHeadSize) +
         column / 8 * kWarpgroupThreads + threadIdx.x % kWarpgroupThreads;
}

template <int kHeadSize, int kColumns>
__device__ __forceinline__ void add_to_sums(float* sums, int64_t unit, int first_column,
                                            const Accumulator<kColumns>& part) {
  float4* target = sums_at<kHeadSize>(sums, unit, first_column);
#pragma unroll
  for (int i = 0; i < part.kSize; i += 4) {
    asm volatile("red.relaxed.gpu.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(
                     target + i / 4 * kWarpgroupThreads),
                 "f"(part.at[i]), "f"(part.at[i + 1]), "f"(part.at[i + 2]), "f"(part.at[i + 3])
                 : "memory");
  }
}

// Both passes give one warpgroup to each unit of each head.
struct QueryPassParams {
  AttnCall call;
  Workspace workspace;
  TokenLayout layout;

  __device__ int plane() const { return blockIdx.x / layout.units(); }
  __device__ int token(int row) const {
    return layout.token(layout.unit(blockIdx.x % layout.units()), row);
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

// Fills RowStats, and clears the sums and the counters.
template <class T, int kHeadSize>
__global__ void __launch_bounds__(kWarpgroupThreads)
    prepare_kernel(const __grid_constant__ QueryPassParams params) {
  constexpr int kRowThreads = kHeadSize / 8, kRowsAtOnce = kWarpgroupThreads / kRowThreads;
  const AttnCall& call = params.call;
  const int column = threadIdx.x % kRowThreads * 8;
  __shared__ float dots[kUnitTokens];
#pragma unroll
  for (int i = 0; i < kUnitTokens / kRowsAtOnce; ++i) {
    const int row = i * kRowsAtOnce + threadIdx.x / kRowThreads;
    const int token = smaller(params.token(row), call.queries - 1);
    float dot =
        dot8(params.row<T>(call.out, token) + column, params.row<T>(call.grad_out, token) + column);
#pragma unroll
    for (int distance = 1; distance < kRowThreads; distance *= 2) {
      dot += __shfl_xor_sync(~0u, dot, distance);
    }
    if (column == 0) dots[row] = dot;
  }
#pragma unroll
  for (int first = 0; first < kHeadSize; first += 8) {
    *sums_at<kHeadSize>(params.workspace.grad_q_sums, blockIdx.x, first) = {0.f, 0.f, 0.f, 0.f};
  }
  if (blockIdx.x == 0 && threadIdx.x == 0) *params.workspace.counters = {};
  __syncthreads();

  const int row = threadIdx.x;
  if (row >= kUnitTokens) return;
  const int token = params.token(row);
  const int64_t at = int64_t(params.plane()) * call.queries + token;
  const float lse = token < call.queries ? call.lse[at] : -INFINITY;
  const bool live = lse != -INFINITY;
  RowStats& stats = params.workspace.stats[blockIdx.x];
  stats.lse_log2[row] = live ? lse * kLog2E : INFINITY;
  stats.delta[row] = live ? dots[row] - (call.grad_lse ? call.grad_lse[at] : 0.f) : 0.f;
}

// Scales and rounds the sums into grad_q.
template <class T, int kHeadSize>
__global__ void __launch_bounds__(kWarpgroupThreads)
    finish_kernel(const __grid_constant__ QueryPassParams params) {
  Accumulator<kHeadSize> sums;
#pragma unroll
  for (int i = 0; i < sums.kSize; i += 4) {
    const float4 four = *sums_at<kHeadSize>(params.workspace.grad_q_sums, blockIdx.x, 2 * i);
    sums.at[i] = four.x, sums.at[i + 1] = four.y, sums.at[i + 2] = four.z, sums.at[i + 3] = four.w;
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int token = params.token(sums.row(half));
    store_row(params.row<T>(params.call.grad_q, token), token < params.call.queries, sums, half,
              params.call.scale);
  }
}

}  // namespace attn
