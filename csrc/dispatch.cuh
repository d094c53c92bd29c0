// From a call's run-time fields to the compile-time parameters of its kernels.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "schedule/block_lists.cuh"
#include "schedule/sliding_tile.h"
#include "workspace.h"

namespace attn {

void forward(const AttnCall& call);
void backward(const AttnCall& call);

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

// Also enqueues whatever the schedule needs built.
template <Side kSide, class Run>
void with_schedule(const AttnCall& call, const Workspace& workspace, Run run) {
  if (call.op == ATTN_SLIDING_TILE) return run(SlidingTileSchedule<kSide>(call));
  if (call.op != ATTN_BLOCK_SPARSE) throw std::invalid_argument("the op is unknown");
  const BlockSparseSchedule<kSide> schedule(call, workspace.lists);
  build_lists(schedule, call);
  run(schedule);
}

}  // namespace attn
