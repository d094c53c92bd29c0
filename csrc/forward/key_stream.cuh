// The forward's producer: it keeps a pair of query units, and streams keys and values past them.
#pragma once

#include "hopper/kept_source.cuh"
#include "hopper/ring.cuh"
#include "schedule/pair_cursor.cuh"
#include "workspace.h"

namespace attn {

constexpr int kStepVisits = 2;
constexpr int kStepKeys = kStepVisits * kUnitTokens;

// What the consumers learn of an item. A negative batch ends the kernel.
template <class Kept>
struct QueryItem {
  int batch, head;
  Kept queries[kConsumers];
  PairSteps steps;
};

// Seven slots of 32 KB fill the chip at D=128. The queries pass through a key slot on their way to
// the consumers' registers, and so need no room of their own.
template <int kHeadSize, class Schedule>
struct KeyStreamStorage {
  static constexpr int kKeySlots = kHeadSize == 64 ? 6 : 4, kValueSlots = kHeadSize == 64 ? 6 : 3;
  using Slot = Tile<kStepKeys, kHeadSize>;

  Slot keys[kKeySlots], values[kValueSlots];
  Ring<kKeySlots> key_ring;
  Ring<kValueSlots> value_ring;
  // For each half unit of a key slot, how many of its first rows are padding.
  alignas(4) uint8_t pads[kKeySlots][2 * kStepVisits];
  QueryItem<typename Schedule::Kept> items[kKeySlots];
  uint32_t mailbox[2];

  __device__ void init() {
    key_ring.init(kStepVisits);
    value_ring.init(kStepVisits);
  }
};

template <class Schedule>
struct KeyStreamParams {
  KeptSourceOf<Schedule> q;
  TensorMap k, v;
  Schedule schedule;
  WorkQueue queue;
  int group;

  KeyStreamParams(const AttnCall& call, const Schedule& schedule, const Workspace& workspace)
      : q(call.q, call, call.heads, schedule.kept_layout()),
        k(workspace.visited[0].streamed, call, call.kv_heads, schedule.visited_layout()),
        v(workspace.visited[1].streamed, call, call.kv_heads, schedule.visited_layout()),
        schedule(schedule),
        queue(&workspace.counters->items_taken, call.batch, call.heads, schedule.pairs()),
        group(call.heads / call.kv_heads) {}
};

// Each of the four producer warps loads one half of every slot, of keys or of values. They share
// schedulers with the consumers' warps, so a single busy one would hold its warpgroups back.
template <bool kKeys, int kHeadSize, class Schedule, int kSlots>
__device__ __forceinline__ void stream_part(const KeyStreamParams<Schedule>& params,
                                            KeyStreamStorage<kHeadSize, Schedule>& storage,
                                            Ring<kSlots>& slots, int part) {
  RingWriter ring(slots);
  params.queue.template for_each<4>(storage.mailbox, [&](Work work) {
    const Schedule& schedule = params.schedule;
    int query_slot;
    if constexpr (kKeys) {
      const auto queries = schedule.kept(work.batch, work.head, work.pair, part);
      query_slot = ring.acquire();
      if (lane_index() == 0) storage.items[query_slot].queries[part] = queries;
      params.q.load(storage.keys[query_slot], part * kUnitTokens, schedule.kept_layout(),
                    work.batch, work.head, queries, ring.full(query_slot, kBoth));
    }
    PairCursor<Schedule, kStepVisits> cursor(schedule, work, part, 0);
    const PairSteps steps = cursor.steps();
    if constexpr (kKeys) {
      auto& item = storage.items[query_slot];
      if (threadIdx.x == 0) item.batch = work.batch, item.head = work.head, item.steps = steps;
      ring.full(query_slot, kBoth).arrive_once();
    }
    const int kv_head = work.head / params.group;
    cursor.for_each_load(steps, [&](Visit visit, int audience) {
      const int slot = ring.acquire();
      if (!cute::elect_one_sync()) return;
      if constexpr (kKeys) {
        storage.pads[slot][2 * part] = visit.pad(0);
        storage.pads[slot][2 * part + 1] = visit.pad(1);
      }
      auto& tile = kKeys ? storage.keys[slot] : storage.values[slot];
      Barrier& full = ring.full(slot, audience);
      full.arrive_expecting(sizeof(tile) / kStepVisits);
      load_visit(tile, part * kUnitTokens, kKeys ? params.k : params.v, schedule.visited_layout(),
                 work.batch, kv_head, visit, full);
    });
  });

  if constexpr (kKeys) {
    const int slot = ring.acquire();
    if (threadIdx.x == 0) storage.items[slot].batch = -1;
    if (lane_index() == 0) ring.full(slot, kBoth).arrive_expecting(0);
  }
}

template <int kHeadSize, class Schedule>
__device__ __forceinline__ void stream_keys(const KeyStreamParams<Schedule>& params,
                                            KeyStreamStorage<kHeadSize, Schedule>& storage,
                                            int warp) {
  if (warp < kStepVisits) {
    stream_part<true>(params, storage, storage.key_ring, warp);
  } else {
    stream_part<false>(params, storage, storage.value_ring, warp - kStepVisits);
  }
}

}  // namespace attn
