// TMA loads of units from a strided [B,H,S,D] tensor.
#pragma once

#include <cuda.h>

#include <cute/arch/copy_sm90_tma.hpp>

#include "hopper/tile.cuh"
#include "schedule/packed_layout.h"
#include "schedule/token_layout.h"

namespace attn {

// A tensor map has five axes and a raster canvas takes four, so batch and head share the fifth. Its
// stride is the greatest common divisor of theirs.
struct TensorMap {
  CUtensorMap runs;       // (column, row in the unit, the unit's first token, 1, plane)
  CUtensorMap half_runs;  // The same, with a box of 32 rows
  CUtensorMap boxes;      // (column, w, h, t, plane), in raster order only
  int batch_planes, head_planes;

  TensorMap(const AttnTensor& tensor, const AttnCall& call, int heads, const TokenLayout& layout);
  TensorMap(const AttnTensor& tensor, const AttnCall& call, int heads, const PackedLayout& layout)
      : TensorMap(tensor, call, heads, TokenLayout{layout.tokens}) {}
};

// Starts loading 64 rows of a tile. One thread calls it.
template <int kRows, int kColumns, class Layout>
__device__ __forceinline__ void load_visit(Tile<kRows, kColumns>& tile, int first_row,
                                           const TensorMap& map, const Layout& layout, int batch,
                                           int head, Visit visit, Barrier& full) {
  const int plane = batch * map.batch_planes + head * map.head_planes;
  auto load = [&](const CUtensorMap& shape, int row, Extent corner) {
#pragma unroll
    for (int column = 0; column < kColumns; column += kPanelColumns) {
      cute::SM90_TMA_LOAD_5D::copy(&shape, &full.state,
                                   uint64_t(cute::TMA::CacheHintSm90::EVICT_NORMAL),
                                   tile.bytes + row * kPanelRowBytes + tile.offset(0, column),
                                   column, corner.w, corner.h, corner.t, plane);
    }
  };
  if constexpr (std::is_same_v<Layout, TokenLayout>) {
    if (visit.paired()) {
      load(map.half_runs, first_row, {0, layout.start(visit.unit), -visit.pad(0)});
      return load(map.half_runs, first_row + kHalfUnitTokens,
                  {0, layout.start(visit.partner), -visit.pad(1)});
    }
    if (visit.unit.index() < layout.boxes) {
      return load(map.boxes, first_row, layout.corner(visit.unit.index()));
    }
  }
  load(map.runs, first_row, {0, layout.start(visit.unit), -visit.unit.pad()});
}

}  // namespace attn
