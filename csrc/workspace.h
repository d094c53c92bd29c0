// How a call's scratch memory is divided.
#pragma once

#include "schedule/block_sparse.h"
#include "schedule/ragged_planner.h"

namespace attn {

// What the backward needs to know of the queries at 64 consecutive places.
struct alignas(16) RowStats {
  float lse_log2[kUnitTokens];  // +inf for a row that is padding or saw no key: its weights are 0.
  float delta[kUnitTokens];     // grad_out . out - grad_lse
};

// Zero when a call starts.
struct Counters {
  uint32_t items_taken;
  uint32_t sweep;     // See QueryStream.
  uint32_t huge_lse;  // Whether any LSE is so large that its rounding shows in the weights.
};

// One of the two tensors that a main kernel streams: the caller's, or a packed copy of it.
struct VisitedTensor {
  AttnTensor source, streamed;
  int batch = 0, heads = 1;  // Of the copy. An expanded axis is copied once.

  int copied_planes() const { return batch * heads; }
};

class Workspace {
 public:
  int64_t bytes = 0;
  Counters* counters;
  void* lists = nullptr;
  Extent* windows = nullptr;
  UnitPlan* plans = nullptr;
  VisitedTensor visited[2];      // k and v, or q and grad_out
  RowStats* stats = nullptr;     // [B,H,query units]
  float* grad_q_sums = nullptr;  // [B,H,query units,64 * D]

  explicit Workspace(const AttnCall& call) : base_(reinterpret_cast<uintptr_t>(call.workspace)) {
    const bool forward = call.direction == ATTN_FORWARD;
    counters = take<Counters>(1);
    visited[0].source = visited[0].streamed = forward ? call.k : call.q;
    visited[1].source = visited[1].streamed = forward ? call.v : call.grad_out;
    if (call.op == ATTN_BLOCK_SPARSE) {
      lists = take<char>(forward ? BlockSparseSchedule<Side::kQueries>::storage_bytes(call)
                                 : BlockSparseSchedule<Side::kKeys>::storage_bytes(call));
    } else if (call.op == ATTN_SLIDING_TILE) {
      take_for_sliding_tile(call, forward ? call.kv_heads : call.heads);
    }
    if (forward) return;
    const int64_t units = int64_t(call.batch) * call.heads * count_units(call.queries);
    stats = take<RowStats>(units);
    grad_q_sums = take<float>(units * kUnitTokens * call.head_size);
  }

 private:
  template <class T>
  T* take(int64_t count) {
    const uintptr_t address = base_ + bytes;
    bytes += (count * sizeof(T) + 255) / 256 * 256;
    return reinterpret_cast<T*>(address);
  }

  void take_for_sliding_tile(const AttnCall& call, int visited_heads) {
    const Video video(call);
    const Windows on_host(call);
    if (on_host.table) windows = take<Extent>(call.heads);
    if (video.even()) return;
    const RaggedPlanner planner(call, video, on_host);
    plans = take<UnitPlan>(planner.plans());
    if (planner.layout().in_place()) return;
    for (VisitedTensor& tensor : visited) take_copy(tensor, call, visited_heads);
  }

  void take_copy(VisitedTensor& tensor, const AttnCall& call, int heads) {
    const AttnTensor& source = tensor.source;
    if (source.token_stride == 0) return;  // Equal tokens are in every order.
    tensor.batch = source.batch_stride ? call.batch : 1;
    tensor.heads = source.head_stride ? heads : 1;
    const int64_t plane = int64_t(call.queries) * call.head_size;
    tensor.streamed = {take<uint16_t>(tensor.copied_planes() * plane),
                       tensor.batch > 1 ? tensor.heads * plane : 0, tensor.heads > 1 ? plane : 0,
                       call.head_size};
  }

  uintptr_t base_;
};

}  // namespace attn
