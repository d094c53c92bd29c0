// The 8-bit forward's producer: it streams quantised keys and values past a pair of query units.
#pragma once

#include "eight_bit/scratch.h"
#include "eight_bit/totals.cuh"
#include "hopper/kept_source.cuh"
#include "hopper/ring.cuh"
#include "schedule/pair_cursor.cuh"

namespace attn::eight_bit {

constexpr int kStepVisits = 2, kStepHalves = 2 * kStepVisits;
constexpr int kStepKeys = kStepVisits * kUnitTokens;

// What a consumer learns of an item. A negative batch ends the kernel.
template <class Kept>
struct alignas(16) QueryItem {
  int batch, head, plane;
  Kept queries;
  PairSteps steps;
};

template <class Schedule>
struct Storage {
  static constexpr int kSlots = 5;

  // A consumer's queries, still in 16 bits, pass through a key slot on their way to its registers.
  union KeySlot {
    KeyHalf halves[kStepHalves];
    Tile<kUnitTokens, kHeadSize> queries;
  };

  KeySlot keys[kSlots];
  ValueHalf values[kSlots][kStepHalves];
  TotalsStorage totals[kConsumers];
  KeyScales key_scales[kSlots][kStepHalves];
  Ring<kSlots> key_ring, value_ring;
  // For each half unit of a key slot, how many of its first rows are padding.
  alignas(4) uint8_t pads[kSlots][kStepHalves];
  QueryItem<typename Schedule::Kept> items[kSlots];
  uint32_t mailbox[2];

  __device__ void init() {
    key_ring.init(kStepVisits);
    value_ring.init(kStepVisits);
  }
};

template <class Schedule>
struct StreamParams {
  KeptSourceOf<Schedule> q;
  Quantized quantized;
  Schedule schedule;
  WorkQueue queue;
  int group;

  StreamParams(const AttnCall& call, const Schedule& schedule, const Scratch& scratch)
      : q(call.q, call, call.heads, schedule.kept_layout()),
        quantized(scratch.quantized),
        schedule(schedule),
        queue(&scratch.counters->items_taken, call.batch, call.heads, schedule.pairs()),
        group(call.heads / call.kv_heads) {}
};

// Starts copying the two halves of a visit. A short unit has all its keys in its second half.
template <class Half>
__device__ __forceinline__ void copy_visit(Half* target, const Half* all, int64_t first_half,
                                           Visit visit, Barrier& full) {
  auto copy = [&](Half* to, int64_t from, int count) {
    cute::SM90_BULK_COPY_G2S::copy(all + from, &full.state, to, count * sizeof(Half));
  };
  const int64_t first = first_half + 2 * visit.unit.index();
  if (!visit.paired()) return copy(target, visit.unit.empty() ? 0 : first, 2);
  copy(target, first + 1, 1);
  copy(target + 1, first_half + 2 * visit.partner.index() + 1, 1);
}

// As in 16 bits, each of the four producer warps loads one half of every slot, of keys or values.
template <bool kKeys, class Schedule>
__device__ __forceinline__ void stream_part(const StreamParams<Schedule>& params,
                                            Storage<Schedule>& storage, int part) {
  RingWriter ring(kKeys ? storage.key_ring : storage.value_ring);
  const auto& quantized = params.quantized;
  params.queue.template for_each<4>(storage.mailbox, [&](Work work) {
    const Schedule& schedule = params.schedule;
    const int plane = quantized.planes.of(work.batch, work.head / params.group);
    int own_slot, other_slot;
    if constexpr (kKeys) {
      const auto queries = schedule.kept(work.batch, work.head, work.pair, part);
      const int first = ring.acquire(), second = ring.acquire();
      own_slot = part ? second : first, other_slot = part ? first : second;
      if (lane_index() == 0) storage.items[own_slot] = {work.batch, work.head, plane, queries};
      params.q.load(storage.keys[own_slot].queries, 0, schedule.kept_layout(), work.batch,
                    work.head, queries, ring.full(own_slot, part));
      ring.full(other_slot, 1 - part).arrive_once();
    }
    PairCursor<Schedule, kStepVisits> cursor(schedule, work, part, 0);
    const PairSteps steps = cursor.steps();
    if constexpr (kKeys) {
      if (lane_index() == 0) storage.items[own_slot].steps = steps;
      ring.full(own_slot, part).arrive_once();
    }
    const int64_t first_half = quantized.first_half(plane);
    cursor.for_each_load(steps, [&](Visit visit, int audience) {
      const int slot = ring.acquire(), half = 2 * part;
      if (!cute::elect_one_sync()) return;
      Barrier& full = ring.full(slot, audience);
      if constexpr (kKeys) {
        storage.pads[slot][half] = visit.pad(0);
        storage.pads[slot][half + 1] = visit.pad(1);
        full.arrive_expecting(2 * (sizeof(KeyHalf) + sizeof(KeyScales)));
        copy_visit(storage.keys[slot].halves + half, quantized.keys, first_half, visit, full);
        copy_visit(storage.key_scales[slot] + half, quantized.key_scales, first_half, visit, full);
      } else {
        full.arrive_expecting(2 * sizeof(ValueHalf));
        copy_visit(storage.values[slot] + half, quantized.values, first_half, visit, full);
      }
    });
  });

  if constexpr (kKeys) {
    for (int consumer = 0; consumer < kConsumers; ++consumer) {
      const int slot = ring.acquire();
      if (threadIdx.x == 0) storage.items[slot].batch = -1;
      if (lane_index() == 0) ring.full(slot, consumer).arrive_expecting(0);
    }
  }
}

template <class Schedule>
__device__ __forceinline__ void stream_keys(const StreamParams<Schedule>& params,
                                            Storage<Schedule>& storage, int warp) {
  if (warp < kStepVisits) {
    stream_part<true>(params, storage, warp);
  } else {
    stream_part<false>(params, storage, warp - kStepVisits);
  }
}

}  // namespace attn::eight_bit
