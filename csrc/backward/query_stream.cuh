// The backward's producer: it keeps a pair of key units, and streams queries past them.
#pragma once

#include "hopper/ring.cuh"
#include "hopper/tensor_map.cuh"
#include "schedule/pair_cursor.cuh"
#include "workspace.h"

namespace attn {

// What the consumers learn of an item, once for each query head of its group. A negative batch
// ends the kernel.
struct KeyItem {
  int batch, kv_head, group_member;
  Unit keys[kConsumers];
  PairSteps steps;
};

template <int kHeadSize>
struct QueryStreamStorage {
  static constexpr int kSlots = kHeadSize == 64 ? 8 : 4, kItemSlots = 2;
  static constexpr int kKeys = kConsumers * kUnitTokens;

  Tile<kKeys, kHeadSize> k, v;
  Tile<kUnitTokens, kHeadSize> q[kSlots], grad_out[kSlots];
  Tile<kKeys, kUnitTokens> grad_scores[2];
  RowStats stats[kSlots];
  int units[kSlots];  // Counted over all heads, as the workspace does.
  KeyItem items[kItemSlots];
  Ring<kSlots> query_ring;
  Ring<kItemSlots> item_ring;
  Ring<1> key_ring;
  Barrier exchange;
  uint32_t mailbox[2];

  __device__ void init() {
    query_ring.init(1);
    item_ring.init(1);
    key_ring.init(1);
    exchange.init(kConsumerThreads);
  }
};

template <class Schedule>
struct QueryStreamParams {
  TensorMap q, grad_out, k, v;
  Schedule schedule;
  WorkQueue queue;
  const RowStats* stats;
  uint32_t* sweep;
  int group;

  QueryStreamParams(const AttnCall& call, const Schedule& schedule, const Workspace& workspace)
      : q(call.q, call, call.heads, schedule.visited_layout()),
        grad_out(call.grad_out, call, call.heads, schedule.visited_layout()),
        k(call.k, call, call.kv_heads, schedule.kept_layout()),
        v(call.v, call, call.kv_heads, schedule.kept_layout()),
        schedule(schedule),
        queue(&workspace.counters->items_taken, call.batch, call.kv_heads, schedule.pairs()),
        stats(workspace.stats),
        sweep(&workspace.counters->sweep),
        group(call.heads / call.kv_heads) {}
};

// Run by one warp.
//
// A head's queries, output gradients and sums can outgrow L2. So all blocks sweep the queries
// together: each adds its progress to a common counter, which wraps once a sweep, and starts a new
// list at the place that the counter shows.
template <int kHeadSize, class Schedule>
class QueryStream {
  using Storage = QueryStreamStorage<kHeadSize>;

 public:
  __device__ QueryStream(const QueryStreamParams<Schedule>& params, Storage& storage)
      : params_(params),
        storage_(storage),
        queries_(storage.query_ring),
        items_(storage.item_ring),
        keys_(storage.key_ring) {}

  __device__ __forceinline__ void run() {
    params_.queue.template for_each<1>(storage_.mailbox, [this](Work work) {
#pragma unroll 1
      for (int member = 0; member < params_.group; ++member) serve(work, member);
    });
    announce({-1});
  }

 private:
  __device__ __forceinline__ void serve(Work work, int group_member) {
    const int head = work.head * params_.group + group_member;
    const uint32_t rotation = uniform(__ldcg(params_.sweep));
    PairCursor<Schedule, 1> cursor(params_.schedule, {work.batch, head, work.pair}, 0, rotation);
    const KeyItem item{
        work.batch, work.head, group_member, {cursor.kept(0), cursor.kept(1)}, cursor.steps()};
    announce(item);
    if (group_member == 0) load_keys(item);

    const int own_loads = item.steps.first + item.steps.second - 2 * item.steps.shared;
    const uint32_t progress = UINT32_MAX / (gridDim.x * larger(own_loads, 1));
    cursor.for_each_load(item.steps, [&](Visit visit, int audience) {
      load_queries(work.batch, head, visit, audience);
      if (audience != kBoth && lane_index() == 0) atomicAdd(params_.sweep, progress);
    });
  }

  __device__ __forceinline__ void announce(const KeyItem& item) {
    const int slot = items_.acquire();
    if (!cute::elect_one_sync()) return;
    storage_.items[slot] = item;
    items_.full(slot, kBoth).arrive_expecting(0);
  }

  __device__ __forceinline__ void load_keys(const KeyItem& item) {
    Barrier& full = keys_.full(keys_.acquire(), kBoth);
    if (!cute::elect_one_sync()) return;
    full.arrive_expecting(sizeof(storage_.k) + sizeof(storage_.v));
    const TokenLayout& layout = params_.schedule.kept_layout();
#pragma unroll
    for (int i = 0; i < kConsumers; ++i) {
      const int row = i * kUnitTokens;
      load_visit(storage_.k, row, params_.k, layout, item.batch, item.kv_head, {item.keys[i]},
                 full);
      load_visit(storage_.v, row, params_.v, layout, item.batch, item.kv_head, {item.keys[i]},
                 full);
    }
  }

  __device__ __forceinline__ void load_queries(int batch, int head, Visit visit, int audience) {
    const TokenLayout& layout = params_.schedule.visited_layout();
    const int plane = batch * params_.queue.heads * params_.group + head;
    const int index = plane * layout.units() + visit.unit.index();
    const int slot = queries_.acquire();
    if (!cute::elect_one_sync()) return;
    Barrier& full = queries_.full(slot, audience);
    storage_.units[slot] = index;
    full.arrive_expecting(2 * sizeof(storage_.q[0]) + sizeof(RowStats));
    load_visit(storage_.q[slot], 0, params_.q, layout, batch, head, visit, full);
    load_visit(storage_.grad_out[slot], 0, params_.grad_out, layout, batch, head, visit, full);
    cute::SM90_BULK_COPY_G2S::copy(params_.stats + index, &full.state, storage_.stats + slot,
                                   sizeof(RowStats));
  }

  const QueryStreamParams<Schedule>& params_;
  Storage& storage_;
  RingWriter<Storage::kSlots> queries_;
  RingWriter<Storage::kItemSlots> items_;
  RingWriter<1> keys_;
};

}  // namespace attn
