// Whether a block mask keeps enough to repay quantising. The host cannot know without a sync, so it
// enqueues the forward in 8 bits and in 16, and the kernels of one of them return at once.
#pragma once

#include "hopper/launch.cuh"
#include "schedule/schedule_workspace.h"

namespace attn::eight_bit {

constexpr int kSampledLists = 1024;

struct DensityParams {
  BlockSparseSchedule<Side::kQueries> schedule;
  float fewest_visits;
  Counters* counters;
};

// A thread takes one list from its share of them, at a place that follows no period of the mask.
__global__ void __launch_bounds__(kSampledLists)
    judge_density_kernel(const __grid_constant__ DensityParams params) {
  const int units = params.schedule.kept_layout().units(), slots = 2 * params.schedule.pairs();
  const int64_t lists = params.schedule.lists() / slots * units;
  const int64_t list = (threadIdx.x * lists + threadIdx.x * 2654435761u % lists) / kSampledLists;
  // An odd last unit has a slot for a partner, which is no row of the mask.
  const int64_t slot = list / units * slots + list % units;
  __shared__ unsigned long long visits;
  if (threadIdx.x == 0) visits = 0;
  __syncthreads();
  const uint32_t in_warp = __reduce_add_sync(~0u, params.schedule.header_of(slot).count);
  if (threadIdx.x % 32 == 0) atomicAdd(&visits, in_warp);
  __syncthreads();
  if (threadIdx.x == 0) params.counters->too_sparse = visits < params.fewest_visits * kSampledLists;
}

inline void judge_density(const AttnCall& call, const BlockSparseSchedule<Side::kQueries>& schedule,
                          Counters* counters) {
  launch(judge_density_kernel, 1, kSampledLists, 0, call,
         DensityParams{schedule, call.block_sparse.fewest_visits_for_8_bits, counters});
}

}  // namespace attn::eight_bit
