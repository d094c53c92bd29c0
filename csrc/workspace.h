// How the scratch memory of a call in 16 bits is divided.
#pragma once

#include "backward/group_parts.h"
#include "schedule/schedule_workspace.h"

namespace attn {

// What the backward needs to know of the queries at 64 consecutive places.
struct alignas(16) RowStats {
  float lse_log2[kUnitTokens];  // +inf for a row that is padding or saw no key: its weights are 0.
  float delta[kUnitTokens];     // grad_out . out - grad_lse
};

// One of the two tensors that a main kernel streams: the caller's, or a packed copy of it.
struct VisitedTensor {
  AttnTensor source, streamed;
  int batch = 0, heads = 1;  // Of the copy. An expanded axis is copied once.

  int copied_planes() const { return batch * heads; }
};

class Workspace : public ScheduleWorkspace<PackedLayout> {
 public:
  VisitedTensor visited[2];      // k and v, or q and grad_out
  RowStats* stats = nullptr;     // [B,H,query units]
  float* grad_q_sums = nullptr;  // [B,H,query units,64 * D]
  int group_parts = 1;
  AttnTensor grad_k{}, grad_v{};  // [B,Hkv * group_parts,Sk,D]: with one part, the caller's

  explicit Workspace(const AttnCall& call) : ScheduleWorkspace(call) {
    const bool forward = call.direction == ATTN_FORWARD;
    visited[0].source = visited[0].streamed = forward ? call.k : call.q;
    visited[1].source = visited[1].streamed = forward ? call.v : call.grad_out;
    if (is_ragged_video(call) && !PackedLayout(call, Video(call)).in_place()) {
      const int heads = forward ? call.kv_heads : call.heads;
      for (VisitedTensor& tensor : visited) take_copy(tensor, call, heads);
    }
    if (forward) return;
    const int64_t units = int64_t(call.batch) * call.heads * count_units(call.queries);
    stats = take<RowStats>(units);
    grad_q_sums = take<float>(units * kUnitTokens * call.head_size);
    group_parts = count_group_parts(call);
    grad_k = take_parts(call.grad_k, call);
    grad_v = take_parts(call.grad_v, call);
  }

 private:
  AttnTensor take_parts(const AttnTensor& whole, const AttnCall& call) {
    if (group_parts == 1) return whole;
    const int64_t plane = int64_t(call.keys) * call.head_size;
    const int64_t entry = plane * call.kv_heads * group_parts;
    return {take<uint16_t>(call.batch * entry), entry, plane, call.head_size};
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
};

}  // namespace attn
