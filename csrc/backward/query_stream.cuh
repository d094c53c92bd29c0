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

  __device__ void init() {
    query_ring.init();
    item_ring.init();
    key_ring.init();
    exchange.init(kConsumerWarps);
  }
};

template <class Schedule>
struct QueryStreamParams {
  TensorMap q, grad_out, k, v;
  Schedule schedule;
  WorkQueue queue;
  const RowStats* stats;
  int group;

  QueryStreamParams(const AttnCall& call, const Schedule& schedule, const Workspace& workspace)
      : q(call.q, call, call.heads, schedule.visited_layout()),
        grad_out(call.grad_out, call, call.heads, schedule.visited_layout()),
        k(call.k, call, call.kv_heads, schedule.kept_layout()),
        v(call.v, call, call.kv_heads, schedule.kept_layout()),
        schedule(schedule),
        queue(workspace.counter, call.batch, call.kv_heads, schedule.pairs()),
        stats(workspace.stats),
        group(call.heads / call.kv_heads) {}
};

// Run by one warp.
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
    params_.queue.for_each([this](Work work) {
#pragma unroll 1
      for (int member = 0; member < params_.group; ++member) serve(work, member);
    });
    announce({-1});
  }

 private:
  __device__ __forceinline__ void serve(Work work, int group_member) {
    const int head = work.head * params_.group + group_member;
    PairCursor<Schedule> cursor(params_.schedule, {work.batch, head, work.pair});
    const KeyItem item{
        work.batch, work.head, group_member, {cursor.kept(0), cursor.kept(1)}, cursor.steps(1)};
    announce(item);
    if (group_member == 0) load_keys(item);

#pragma unroll 1
    for (int step = 0; step < item.steps.longest(); ++step) {
      cursor.move_to(step);
#pragma unroll 1
      for (int consumer = 0; consumer < kConsumers; ++consumer) {
        if (!item.steps.loads(consumer, step)) continue;
        load_queries(work.batch, head, cursor.visit(consumer, step),
                     item.steps.audience(consumer, step));
      }
    }
  }

  __device__ __forceinline__ void announce(const KeyItem& item) {
    const int slot = items_.acquire();
    if (lane_index() == 0) storage_.items[slot] = item;
    items_.full(slot, kBoth).arrive_warp();
  }

  __device__ __forceinline__ void load_keys(const KeyItem& item) {
    Barrier& full = keys_.full(keys_.acquire(), kBoth);
    if (!cute::elect_one_sync()) return;
    full.arrive_expecting(sizeof(storage_.k) + sizeof(storage_.v));
#pragma unroll
    for (int i = 0; i < kConsumers; ++i) {
      const UnitAddress address(params_.schedule.kept_layout(), item.keys[i]);
      load_unit(storage_.k, i * kUnitTokens, params_.k, item.batch, item.kv_head, address, full);
      load_unit(storage_.v, i * kUnitTokens, params_.v, item.batch, item.kv_head, address, full);
    }
  }

  __device__ __forceinline__ void load_queries(int batch, int head, Unit unit, int audience) {
    const TokenLayout& layout = params_.schedule.visited_layout();
    const UnitAddress address(layout, unit);
    const int plane = batch * params_.queue.heads * params_.group + head;
    const int index = plane * layout.units() + unit.index();
    const int slot = queries_.acquire();
    if (!cute::elect_one_sync()) return;
    Barrier& full = queries_.full(slot, audience);
    storage_.units[slot] = index;
    full.arrive_expecting(2 * sizeof(storage_.q[0]) + sizeof(RowStats));
    load_unit(storage_.q[slot], 0, params_.q, batch, head, address, full);
    load_unit(storage_.grad_out[slot], 0, params_.grad_out, batch, head, address, full);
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
