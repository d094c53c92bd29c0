// From a call's run-time fields to the compile-time parameters of its kernels.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "directions.h"
#include "schedule/block_lists.cuh"
#include "schedule/even_tiles.h"
#include "schedule/ragged_tiles.h"
#include "schedule/video_passes.h"
#include "workspace.h"

namespace attn {

template <class T, int kSize>
struct Format {
  using Element = T;
  static constexpr int kHeadSize = kSize;
};

template <class Run>
void with_format(const AttnCall& call, Run run) {
  auto with_element = [&](auto element) {
    if (call.head_size == 64) return run(Format<decltype(element), 64>{});
    if (call.head_size == 128) return run(Format<decltype(element), 128>{});
    throw std::invalid_argument("the head size is neither 64 nor 128");
  };
  if (call.dtype == ATTN_FLOAT16) return with_element(half{});
  if (call.dtype == ATTN_BFLOAT16) return with_element(nv_bfloat16{});
  throw std::invalid_argument("the dtype is neither float16 nor bfloat16");
}

// Also clears the counters, and enqueues whatever the schedule needs built.
template <Side kSide, class AnyWorkspace, class Run>
void with_schedule(const AttnCall& call, const AnyWorkspace& workspace, Run run) {
  using Layout = typename AnyWorkspace::RaggedLayout;
  check(cudaMemsetAsync(workspace.counters, 0, sizeof(Counters), stream_of(call)),
        "clearing the counters");
  if (call.op == ATTN_SLIDING_TILE) {
    const Video video(call);
    const Windows windows = windows_on_device(call, workspace.windows);
    if (video.even()) return run(EvenTileSchedule<kSide>(call, video, windows));
    const RaggedPlanner<Layout> planner(call, video, windows);
    make_plans(call, planner, workspace.plans);
    if constexpr (std::is_same_v<Layout, PackedLayout>) pack(call, workspace, planner.layout());
    return run(RaggedTileSchedule<kSide, Layout>(call, video, planner, workspace.plans));
  }
  if (call.op != ATTN_BLOCK_SPARSE) throw std::invalid_argument("the op is unknown");
  const BlockSparseSchedule<kSide> schedule(call, workspace.lists);
  build_lists(schedule, call);
  run(schedule);
}

}  // namespace attn
