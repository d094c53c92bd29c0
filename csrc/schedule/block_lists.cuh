// Turns a block mask into lists of visits, on the device.
#pragma once

#include "hopper/launch.cuh"
#include "schedule/block_sparse.h"

namespace attn {

constexpr int kListWarps = 4;

// One warp per pair. Softmax does not mind the order of keys, so the units that both members visit
// go first in both lists, where the main loop loads them once.
template <Side kSide>
__global__ void __launch_bounds__(32 * kListWarps)
    build_lists_kernel(const __grid_constant__ BlockSparseSchedule<kSide> schedule) {
  const int lane = threadIdx.x % 32, task = blockIdx.x * kListWarps + threadIdx.x / 32;
  if (task >= schedule.lists() / 2) return;
  const int pair = task % schedule.pairs(), plane = task / schedule.pairs();
  const int batch = plane / schedule.mask_heads(), head = plane % schedule.mask_heads();
  const Unit kept[2] = {schedule.kept(batch, pair, 0), schedule.kept(batch, pair, 1)};
  const int candidates = schedule.visited_layout().units();

  int shared = 0;
#pragma unroll 4
  for (int i = lane; i < candidates; i += 32) {
    const Unit unit = schedule.candidate(batch, i);
    shared +=
        schedule.meets(batch, head, kept[0], unit) & schedule.meets(batch, head, kept[1], unit);
  }
  shared = __reduce_add_sync(~0u, shared);

  // This lane's place among those that append, at the end of a list of `length` entries.
  auto append = [lane](bool taken, int& length) {
    const uint32_t takers = __ballot_sync(~0u, taken);
    const int place = length + __popc(takers & ((1u << lane) - 1));
    length += __popc(takers);
    return place;
  };
  const int64_t slot = schedule.slot_of(batch, head, pair, 0);
  int shared_length = 0, length[2] = {shared, shared};
  for (int first = 0; first < candidates; first += 32) {
    const Unit unit = schedule.candidate(batch, first + lane);
    const bool met[2] = {schedule.meets(batch, head, kept[0], unit),
                         schedule.meets(batch, head, kept[1], unit)};
    const bool both = met[0] && met[1];
    const int shared_place = append(both, shared_length);
#pragma unroll
    for (int member = 0; member < 2; ++member) {
      const int own_place = append(met[member] && !both, length[member]);
      if (met[member]) schedule.units_of(slot + member)[both ? shared_place : own_place] = unit;
    }
  }
  if (lane < 2) schedule.visits_of(slot + lane) = {lane ? length[1] : length[0], shared};
}

template <Side kSide>
void build_lists(const BlockSparseSchedule<kSide>& schedule, const AttnCall& call) {
  launch(build_lists_kernel<kSide>, ceil_div(int(schedule.lists() / 2), kListWarps),
         32 * kListWarps, 0, call, schedule);
}

}  // namespace attn
