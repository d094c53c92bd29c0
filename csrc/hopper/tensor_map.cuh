// TMA loads of units from a strided [B,H,S,D] tensor.
#pragma once

#include <cuda.h>

#include <cute/arch/copy_sm90_tma.hpp>

#include "hopper/tile.cuh"
#include "schedule/token_layout.h"

namespace attn {

// A tensor map has five axes and a raster canvas takes four, so batch and head share the fifth. Its
// stride is the greatest common divisor of theirs.
struct TensorMap {
  CUtensorMap runs;   // (column, row in the unit, unit, 1, plane)
  CUtensorMap boxes;  // (column, w, h, t, plane), in raster order only
  int batch_planes, head_planes;

  TensorMap(const AttnTensor& tensor, const AttnCall& call, int heads, const TokenLayout& layout);
};

// Where a unit lies in any tensor map of its layout.
struct UnitAddress {
  bool boxed;
  Extent corner;

  __device__ UnitAddress(const TokenLayout& layout, Unit unit)
      : boxed(unit.index() < layout.boxes),
        corner(boxed ? layout.corner(unit.index()) : Extent{0, unit.index(), -unit.pad()}) {}
};

// Starts loading a unit into 64 rows of a tile. One thread calls it.
template <int kRows, int kColumns>
__device__ __forceinline__ void load_unit(Tile<kRows, kColumns>& tile, int first_row,
                                          const TensorMap& map, int batch, int head,
                                          const UnitAddress& unit, Barrier& full) {
  const int plane = batch * map.batch_planes + head * map.head_planes;
#pragma unroll
  for (int column = 0; column < kColumns; column += kPanelColumns) {
    cute::SM90_TMA_LOAD_5D::copy(unit.boxed ? &map.boxes : &map.runs, &full.state,
                                 uint64_t(cute::TMA::CacheHintSm90::EVICT_NORMAL),
                                 tile.bytes + tile.offset(first_row, column), column, unit.corner.w,
                                 unit.corner.h, unit.corner.t, plane);
  }
}

}  // namespace attn
