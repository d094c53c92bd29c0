// The start of a call's scratch memory: what its schedule needs.
#pragma once

#include "schedule/block_sparse.h"
#include "schedule/ragged_planner.h"

namespace attn {

// Zero when a call starts.
struct Counters {
  uint32_t items_taken;
  uint32_t sweep;       // See QueryStream.
  uint32_t huge_lse;    // Whether any LSE is so large that its rounding shows in the weights.
  uint32_t too_sparse;  // For 8 bits. See eight_bit/density.cuh.
};

// `Layout` is that of a ragged video's visited side.
template <class Layout>
class ScheduleWorkspace {
 public:
  using RaggedLayout = Layout;

  int64_t bytes = 0;
  Counters* counters;
  void* lists = nullptr;
  Extent* windows = nullptr;
  UnitPlan* plans = nullptr;

 protected:
  explicit ScheduleWorkspace(const AttnCall& call)
      : base_(reinterpret_cast<uintptr_t>(call.workspace)) {
    counters = take<Counters>(1);
    if (call.op == ATTN_BLOCK_SPARSE) {
      lists = take<char>(call.direction == ATTN_FORWARD
                             ? BlockSparseSchedule<Side::kQueries>::storage_bytes(call)
                             : BlockSparseSchedule<Side::kKeys>::storage_bytes(call));
    } else if (call.op == ATTN_SLIDING_TILE) {
      const Windows on_host(call);
      if (on_host.table) windows = take<Extent>(call.heads);
      if (!is_ragged_video(call)) return;
      plans = take<UnitPlan>(RaggedPlanner<Layout>(call, Video(call), on_host).plans());
    }
  }

  static bool is_ragged_video(const AttnCall& call) {
    return call.op == ATTN_SLIDING_TILE && !Video(call).even();
  }

  template <class T>
  T* take(int64_t count) {
    const uintptr_t address = base_ + bytes;
    bytes += (count * sizeof(T) + 255) / 256 * 256;
    return reinterpret_cast<T*>(address);
  }

 private:
  uintptr_t base_;
};

}  // namespace attn
