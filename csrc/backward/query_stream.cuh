// The backward's producer: it keeps a pair of key units, and streams queries past them.
#pragma once

#include "backward/query_sums.cuh"
#include "hopper/kept_source.cuh"
#include "hopper/ring.cuh"
#include "schedule/pair_cursor.cuh"
#include "workspace.h"

namespace attn {

// What the consumers learn of an item, once for each query head of its group. A negative batch
// ends the kernel.
struct KeyItem {
  int batch, part, group_member;  // The part is counted over all key heads.
  PairSteps steps;
  uint32_t key_position, huge_lse;
};

template <int kHeadSize, class Schedule>
struct QueryStreamStorage {
  using Sums = QuerySums<kHeadSize, Schedule::kPacked>;
  static constexpr int kSlots = kHeadSize == 64 ? 8 : 4, kItemSlots = 2;
  static constexpr int kKeys = kConsumers * kUnitTokens;

  Tile<kKeys, kHeadSize> k, v;
  Tile<kUnitTokens, kHeadSize> q[kSlots], grad_out[kSlots];
  Tile<kKeys, kUnitTokens> grad_scores[2];
  RowStats stats[kSlots];
  typename Sums::Rows rows[2 * kSlots];  // Read until a step after their slot's release.
  typename Schedule::Kept keys[kConsumers];
  KeyItem items[kItemSlots];
  Ring<kSlots> query_ring;
  Ring<kItemSlots> item_ring;
  Ring<1> key_ring;
  Barrier exchange;
  uint32_t mailbox[2];

  __device__ auto& rows_at(uint32_t position) { return rows[position % (2 * kSlots)]; }

  __device__ void init() {
    query_ring.init(1);
    item_ring.init(1);
    key_ring.init(kConsumers);
    exchange.init(kConsumerThreads);
  }
};

template <class Schedule>
struct QueryStreamParams {
  TensorMap q, grad_out;
  KeptSourceOf<Schedule> k, v;
  Schedule schedule;
  WorkQueue queue;
  const RowStats* stats;
  Counters* counters;
  int parts, group;  // A "head" of the queue is one part of a key head: `group` query heads.

  QueryStreamParams(const AttnCall& call, const Schedule& schedule, const Workspace& workspace)
      : q(workspace.visited[0].streamed, call, call.heads, schedule.visited_layout()),
        grad_out(workspace.visited[1].streamed, call, call.heads, schedule.visited_layout()),
        k(call.k, call, call.kv_heads, schedule.kept_layout()),
        v(call.v, call, call.kv_heads, schedule.kept_layout()),
        schedule(schedule),
        queue(&workspace.counters->items_taken, call.batch, call.kv_heads * workspace.group_parts,
              schedule.pairs()),
        stats(workspace.stats),
        counters(workspace.counters),
        parts(workspace.group_parts),
        group(call.heads / queue.heads) {}
};

// One warp streams the queries, and one for each consumer loads its keys and values.
constexpr int kBackwardProducers = 1 + kConsumers;

template <int kHeadSize, class Schedule>
__device__ __forceinline__ void load_keys(const QueryStreamParams<Schedule>& params,
                                          QueryStreamStorage<kHeadSize, Schedule>& storage,
                                          int member) {
  RingWriter ring(storage.key_ring);
  params.queue.template for_each<kBackwardProducers>(storage.mailbox, [&](Work work) {
    const auto keys = params.schedule.kept(work.batch, work.head * params.group, work.pair, member);
    const auto& layout = params.schedule.kept_layout();
    const int row = member * kUnitTokens, kv_head = work.head / params.parts;
    Barrier& full = ring.full(ring.acquire(), kBoth);
    if (lane_index() == 0) storage.keys[member] = keys;
    params.k.load(storage.k, row, layout, work.batch, kv_head, keys, full);
    params.v.load(storage.v, row, layout, work.batch, kv_head, keys, full);
    full.arrive_once();
  });
}

// Run by the block's first warp.
//
// A head's queries, output gradients and sums can outgrow L2. So all blocks sweep the queries
// together: each adds its progress to a common counter, which wraps once a sweep, and starts a new
// list at the place that the counter shows.
template <int kHeadSize, class Schedule>
class QueryStream {
  using Storage = QueryStreamStorage<kHeadSize, Schedule>;

 public:
  __device__ QueryStream(const QueryStreamParams<Schedule>& params, Storage& storage)
      : params_(params),
        storage_(storage),
        queries_(storage.query_ring),
        items_(storage.item_ring) {}

  __device__ __forceinline__ void run() {
    params_.queue.template for_each<kBackwardProducers>(storage_.mailbox, [this](Work work) {
#pragma unroll 1
      for (int member = 0; member < params_.group; ++member) serve(work, member);
      ++key_position_;
    });
    announce({-1});
  }

 private:
  __device__ __forceinline__ void serve(Work work, int group_member) {
    const int head = work.head * params_.group + group_member;
    const uint32_t rotation = uniform(__ldcg(&params_.counters->sweep));
    const uint32_t huge_lse = __ldg(&params_.counters->huge_lse);
    PairCursor<Schedule, 1> cursor(params_.schedule, {work.batch, head, work.pair}, 0, rotation);
    const PairSteps steps = cursor.steps();
    announce({work.batch, work.head, group_member, steps, key_position_, huge_lse});

    const int own_loads = steps.first + steps.second - 2 * steps.shared;
    const uint32_t progress = UINT32_MAX / (gridDim.x * larger(own_loads, 1));
    cursor.for_each_load(steps, [&](Visit visit, int audience) {
      load_queries(work.batch, head, visit, audience);
      if (audience != kBoth && lane_index() == 0) atomicAdd(&params_.counters->sweep, progress);
    });
  }

  __device__ __forceinline__ void announce(const KeyItem& item) {
    const int slot = items_.acquire();
    if (!cute::elect_one_sync()) return;
    storage_.items[slot] = item;
    items_.full(slot, kBoth).arrive_expecting(0);
  }

  __device__ __forceinline__ void load_queries(int batch, int head, Visit visit, int audience) {
    const auto& layout = params_.schedule.visited_layout();
    const int plane = batch * params_.queue.heads * params_.group + head;
    const auto rows = Storage::Sums::rows_of(plane * layout.units(), visit.unit);
    const int slot = queries_.acquire();
    Barrier& full = queries_.full(slot, audience);
    if constexpr (Schedule::kPacked) gather_stats(storage_.stats[slot], rows, full);
    if (!cute::elect_one_sync()) return;
    storage_.rows_at(queries_.position() - 1) = rows;
    full.arrive_expecting(2 * sizeof(storage_.q[0]) + (Schedule::kPacked ? 0 : sizeof(RowStats)));
    load_visit(storage_.q[slot], 0, params_.q, layout, batch, head, visit, full);
    load_visit(storage_.grad_out[slot], 0, params_.grad_out, layout, batch, head, visit, full);
    if constexpr (!Schedule::kPacked) {
      cute::SM90_BULK_COPY_G2S::copy(params_.stats + rows, &full.state, storage_.stats + slot,
                                     sizeof(RowStats));
    }
  }

  // A bulk copy cannot start at every place.
  __device__ __forceinline__ void gather_stats(RowStats& target, PackedRows rows, Barrier& full) {
    auto copy = [](float& to, const float& from) {
      asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(&to)), "l"(&from)
                   : "memory");
    };
#pragma unroll
    for (int half = 0; half < kUnitTokens; half += 32) {
      const int row = half + lane_index();
      if (rows.has(row)) {
        const uint32_t place = rows.place(row);
        const RowStats& source = params_.stats[rows.first_unit + place / kUnitTokens];
        copy(target.lse_log2[row], source.lse_log2[place % kUnitTokens]);
        copy(target.delta[row], source.delta[place % kUnitTokens]);
      } else {
        target.lse_log2[row] = INFINITY;
        target.delta[row] = 0.f;
      }
    }
    full.expect_copies();
    __syncwarp();
  }

  const QueryStreamParams<Schedule>& params_;
  Storage& storage_;
  RingWriter<Storage::kSlots> queries_;
  RingWriter<Storage::kItemSlots> items_;
  uint32_t key_position_ = 0;
};

}  // namespace attn
