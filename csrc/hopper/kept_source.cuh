// Loads the units that a block keeps: by TMA, or row by row where they are parts of cells.
#pragma once

#include "hopper/store.cuh"
#include "hopper/tensor_map.cuh"
#include "schedule/cells.h"

namespace attn {

// One warp calls `load`, and arrives at `full` afterwards.
template <class Layout>
struct KeptSource {
  TensorMap map;

  KeptSource(const AttnTensor& tensor, const AttnCall& call, int heads, const Layout& layout)
      : map(tensor, call, heads, layout) {}

  template <int kRows, int kColumns>
  __device__ __forceinline__ void load(Tile<kRows, kColumns>& tile, int first_row,
                                       const Layout& layout, int batch, int head, Unit unit,
                                       Barrier& full) const {
    unit.bits = uniform(unit.bits);
    if (cute::elect_one_sync()) {
      full.expect(sizeof(Tile<kUnitTokens, kColumns>));
      load_visit(tile, first_row, map, layout, batch, head, {unit}, full);
    }
  }
};

template <>
struct KeptSource<CellLayout> {
  AttnTensor tensor;

  KeptSource(const AttnTensor& tensor, const AttnCall&, int, const CellLayout&) : tensor(tensor) {}

  template <int kRows, int kColumns>
  __device__ __forceinline__ void load(Tile<kRows, kColumns>& tile, int first_row,
                                       const CellLayout& layout, int batch, int head,
                                       const CellUnit& unit, Barrier& full) const {
    constexpr int kRowLanes = kPanelColumns / 8, kRowsAtOnce = 32 / kRowLanes;
    const int column = lane_index() % kRowLanes * 8;
    const uint16_t* plane = row_of<uint16_t>(tensor, batch, head, 0) + column;
#pragma unroll 1
    for (int half = 0; half < kUnitTokens; half += 32) {
      const int tokens = layout.token(unit, half + lane_index());
#pragma unroll 4
      for (int i = 0; i < 32; i += kRowsAtOnce) {
        const int lane = i + lane_index() / kRowLanes, row = half + lane;
        const int token = __shfl_sync(~0u, tokens, lane);
        const bool valid = row >= unit.pad();
        const uint16_t* source = plane + (valid ? token : 0) * tensor.token_stride;
#pragma unroll
        for (int panel = 0; panel < kColumns; panel += kPanelColumns) {
          copy_or_clear(tile.bytes + tile.offset(first_row + row, panel + column), source + panel,
                        valid);
        }
      }
    }
    full.expect_copies();
  }

 private:
  static __device__ __forceinline__ void copy_or_clear(void* target, const void* source,
                                                       bool copy) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(target)),
                 "l"(source), "r"(copy ? 16 : 0)
                 : "memory");
  }
};

template <class Schedule>
using KeptSourceOf = KeptSource<std::decay_t<decltype(std::declval<Schedule>().kept_layout())>>;

}  // namespace attn
