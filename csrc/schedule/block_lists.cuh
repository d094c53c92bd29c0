// Turns a block mask into lists of visits, on the device.
#pragma once

#include "hopper/launch.cuh"
#include "schedule/block_sparse.h"

namespace attn {

constexpr int kListWarps = 4;

// One warp per pair. It sweeps the mask twice: to size the sections of both lists, and to fill
// them.
template <Side kSide>
__global__ void __launch_bounds__(32 * kListWarps, 8)
    build_lists_kernel(const __grid_constant__ BlockSparseSchedule<kSide> schedule) {
  const int lane = threadIdx.x % 32, task = blockIdx.x * kListWarps + threadIdx.x / 32;
  if (task >= schedule.lists() / 2) return;
  const int pair = task % schedule.pairs(), plane = task / schedule.pairs();
  const int batch = plane / schedule.mask_heads(), head = plane % schedule.mask_heads();
  const Unit kept[2] = {schedule.kept(batch, head, pair, 0), schedule.kept(batch, head, pair, 1)};
  const int64_t slot = schedule.slot_of(batch, head, pair, 0);

  auto sweep = [&](auto found) {
#pragma unroll 4
    for (int first = 0; first < schedule.visited_layout().units(); first += 32) {
      const Unit unit = schedule.candidate(batch, first + lane);
      const bool met[2] = {schedule.meets(batch, head, kept[0], unit),
                           schedule.meets(batch, head, kept[1], unit)};
#pragma unroll
      for (int member = 0; member < 2; ++member) {
        const int own = met[member] ? schedule.section_of(unit, met[1 - member]) : kSections;
#pragma unroll
        for (int section = 0; section < kSections; ++section) {
          found(member, section, section == own, unit);
        }
      }
    }
  };

  int cursors[2][kSections] = {};
  sweep([&](int member, int section, bool mine, Unit) { cursors[member][section] += mine; });
#pragma unroll
  for (int member = 0; member < 2; ++member) {
    int sizes[kSections], start = 0;
#pragma unroll
    for (int section = 0; section < kSections; ++section) {
      sizes[section] = __reduce_add_sync(~0u, cursors[member][section]);
      cursors[member][section] = start;
      start += sizes[section];
    }
    if (lane == 0) schedule.header_of(slot + member) = ListHeader::of(sizes);
  }
  sweep([&](int member, int section, bool mine, Unit unit) {
    const uint32_t takers = __ballot_sync(~0u, mine);
    const int place = cursors[member][section] + __popc(takers & ((1u << lane) - 1));
    if (mine) schedule.units_of(slot + member)[place] = unit;
    cursors[member][section] += __popc(takers);
  });
}

template <Side kSide>
void build_lists(const BlockSparseSchedule<kSide>& schedule, const AttnCall& call) {
  launch(build_lists_kernel<kSide>, ceil_div(int(schedule.lists() / 2), kListWarps),
         32 * kListWarps, 0, call, schedule);
}

}  // namespace attn
