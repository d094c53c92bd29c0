// Writes the tables that the sliding_tile schedules read.

#include <algorithm>

#include "hopper/launch.cuh"
#include "schedule/padded_layout.h"
#include "schedule/video_passes.h"

namespace attn {

struct WindowBatch {
  static constexpr int kHeads = 128;
  Extent* target;
  Extent windows[kHeads];
};

__global__ void write_windows_kernel(const __grid_constant__ WindowBatch batch) {
  batch.target[threadIdx.x] = batch.windows[threadIdx.x];
}

Windows windows_on_device(const AttnCall& call, Extent* table) {
  Windows windows(call);
  if (!windows.table) return windows;
  for (int first = 0; first < call.heads; first += WindowBatch::kHeads) {
    const int count = smaller(WindowBatch::kHeads, call.heads - first);
    WindowBatch batch{table + first};
    std::copy_n(windows.table + first, count, batch.windows);
    launch(write_windows_kernel, 1, count, 0, call, batch);
  }
  windows.table = table;
  return windows;
}

template <class Layout>
struct PlanParams {
  RaggedPlanner<Layout> planner;
  UnitPlan* plans;
};

template <class Layout>
__global__ void plan_kernel(const __grid_constant__ PlanParams<Layout> params) {
  const uint32_t index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index < params.planner.plans()) params.plans[index] = params.planner.plan(index);
}

template <class Layout>
void make_plans(const AttnCall& call, const RaggedPlanner<Layout>& planner, UnitPlan* plans) {
  constexpr int kThreads = 64;
  launch(plan_kernel<Layout>, (planner.plans() + kThreads - 1) / kThreads, kThreads, 0, call,
         PlanParams<Layout>{planner, plans});
}

template void make_plans(const AttnCall&, const RaggedPlanner<PackedLayout>&, UnitPlan*);
template void make_plans(const AttnCall&, const RaggedPlanner<PaddedLayout>&, UnitPlan*);

}  // namespace attn
