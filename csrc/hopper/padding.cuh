// Takes padded keys out of a step's scores.
#pragma once

#include "hopper/tile.cuh"

namespace attn {

// Byte i of `pads` says how many columns at the start of half unit i are padding.
template <int kKeys>
__device__ __forceinline__ void hide_padding(Accumulator<kKeys>& scores, uint32_t pads) {
  if (warp_agrees(pads == 0)) return;
  constexpr int kValues = kHalfUnitTokens / 2;
#pragma unroll
  for (int half_unit = 0; half_unit < kKeys / kHalfUnitTokens; ++half_unit) {
    const int pad = pads >> 8 * half_unit & 0xff;
    if (pad == 0) continue;
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      if (scores.column_step(i) < pad - scores.column(0)) {
        scores.at[half_unit * kValues + i] = -INFINITY;
      }
    }
  }
}

}  // namespace attn
