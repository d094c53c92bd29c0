// The producer of a kernel that keeps a pair of query units and streams keys and values past them.
#pragma once

#include "hopper/ring.cuh"
#include "hopper/tensor_map.cuh"
#include "schedule/pair_cursor.cuh"

namespace attn {

constexpr int kStepKeys = 2 * kUnitTokens;

// What the consumers learn of an item. A negative batch ends the kernel.
struct QueryItem {
  int batch, head;
  Unit queries[kConsumers];
  PairSteps steps;
};

// Seven slots of 32 KB fill the chip at D=128. The queries pass through a key slot on their way to
// the consumers' registers, and so need no room of their own.
template <int kHeadSize>
struct KeyStreamStorage {
  static constexpr int kKeySlots = 4, kValueSlots = 3;
  using Slot = Tile<kStepKeys, kHeadSize>;

  Slot keys[kKeySlots], values[kValueSlots];
  Ring<kKeySlots> key_ring;
  Ring<kValueSlots> value_ring;
  int2 pads[kKeySlots];
  QueryItem items[kKeySlots];

  __device__ void init() {
    key_ring.init();
    value_ring.init();
  }
};

template <class Schedule>
struct KeyStreamParams {
  TensorMap q, k, v;
  Schedule schedule;
  WorkQueue queue;
  int group;

  KeyStreamParams(const AttnCall& call, const Schedule& schedule, int* counter)
      : q(call.q, call, call.heads, schedule.kept_layout()),
        k(call.k, call, call.kv_heads, schedule.visited_layout()),
        v(call.v, call, call.kv_heads, schedule.visited_layout()),
        schedule(schedule),
        queue(counter, call.batch, call.heads, schedule.pairs()),
        group(call.heads / call.kv_heads) {}
};

// Run by one warp.
template <int kHeadSize, class Schedule>
class KeyStream {
  using Storage = KeyStreamStorage<kHeadSize>;

 public:
  __device__ KeyStream(const KeyStreamParams<Schedule>& params, Storage& storage)
      : params_(params), storage_(storage), keys_(storage.key_ring), values_(storage.value_ring) {}

  __device__ __forceinline__ void run() {
    params_.queue.for_each([this](Work work) { serve(work); });
    const int slot = keys_.acquire();
    if (lane_index() == 0) storage_.items[slot].batch = -1;
    keys_.full(slot, kBoth).arrive_warp();
  }

 private:
  __device__ __forceinline__ void serve(Work work) {
    const Schedule& schedule = params_.schedule;
    PairCursor<Schedule> cursor(schedule, work);
    const QueryItem item{work.batch, work.head, {cursor.kept(0), cursor.kept(1)}, cursor.steps(2)};
    const int slot = keys_.acquire();
    if (cute::elect_one_sync()) {
      storage_.items[slot] = item;
      load(storage_.keys[slot], params_.q, schedule.kept_layout(), work.batch, work.head,
           item.queries, keys_.full(slot, kBoth));
    }

    // Loads go in the order of use: a consumer's values trail its keys by one step.
    const int kv_head = work.head / params_.group;
    Unit units[kConsumers][2] = {};
#pragma unroll 1
    for (int step = 0; step <= item.steps.longest(); ++step) {
      cursor.move_to(2 * step);
#pragma unroll
      for (int consumer = 0; consumer < kConsumers; ++consumer) {
        auto load_step = [&](int at, const Unit(&pair)[2], auto& ring, auto* tiles,
                             const TensorMap& map, int2* pads) {
          if (!item.steps.loads(consumer, at)) return;
          const int slot = ring.acquire();
          if (!cute::elect_one_sync()) return;
          if (pads) pads[slot] = {pair[0].pad(), pair[1].pad()};
          load(tiles[slot], map, schedule.visited_layout(), work.batch, kv_head, pair,
               ring.full(slot, item.steps.audience(consumer, at)));
        };
        const Unit previous[2] = {units[consumer][0], units[consumer][1]};
        units[consumer][0] = cursor.visit(consumer, 2 * step);
        units[consumer][1] = cursor.visit(consumer, 2 * step + 1);
        load_step(step, units[consumer], keys_, storage_.keys, params_.k, storage_.pads);
        load_step(step - 1, previous, values_, storage_.values, params_.v, nullptr);
      }
    }
  }

  static __device__ __forceinline__ void load(typename Storage::Slot& tile, const TensorMap& map,
                                              const TokenLayout& layout, int batch, int head,
                                              const Unit (&units)[2], Barrier& full) {
    full.arrive_expecting(sizeof(tile));
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      load_unit(tile, i * kUnitTokens, map, batch, head, UnitAddress(layout, units[i]), full);
    }
  }

  const KeyStreamParams<Schedule>& params_;
  Storage& storage_;
  RingWriter<Storage::kKeySlots> keys_;
  RingWriter<Storage::kValueSlots> values_;
};

}  // namespace attn
