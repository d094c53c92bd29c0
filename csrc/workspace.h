// How a call's scratch memory is divided.
#pragma once

#include "schedule/block_sparse.h"

namespace attn {

// What the backward needs to know of a unit of queries, by row on the chip.
struct alignas(16) RowStats {
  float lse_log2[kUnitTokens];  // +inf for a row that is padding or saw no key: its weights are 0.
  float delta[kUnitTokens];     // grad_out . out - grad_lse
};

// Zero when a main kernel starts.
struct Counters {
  uint32_t items_taken;
  uint32_t sweep;  // See QueryStream.
};

struct Workspace {
  int64_t bytes = 0;
  Counters* counters;
  void* lists = nullptr;
  RowStats* stats = nullptr;     // [B,H,query units]
  float* grad_q_sums = nullptr;  // [B,H,query units,64 * D]

  explicit Workspace(const AttnCall& call) {
    auto take = [&](int64_t size) {
      const uintptr_t address = reinterpret_cast<uintptr_t>(call.workspace) + bytes;
      bytes += (size + 255) / 256 * 256;
      return reinterpret_cast<void*>(address);
    };
    counters = static_cast<Counters*>(take(sizeof(Counters)));
    const bool forward = call.direction == ATTN_FORWARD;
    if (call.op == ATTN_BLOCK_SPARSE) {
      lists = take(forward ? BlockSparseSchedule<Side::kQueries>::storage_bytes(call)
                           : BlockSparseSchedule<Side::kKeys>::storage_bytes(call));
    }
    if (forward) return;
    const int64_t units = int64_t(call.batch) * call.heads * count_units(call.queries);
    stats = static_cast<RowStats*>(take(units * sizeof(RowStats)));
    grad_q_sums = static_cast<float*>(take(units * kUnitTokens * call.head_size * sizeof(float)));
  }
};

}  // namespace attn
