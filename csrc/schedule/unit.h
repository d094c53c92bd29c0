// Every kernel works on units of 64 tokens: the rows of one wgmma, and one TMA box.
#pragma once

#include <stdint.h>

#include "api.h"

#ifdef __CUDACC__
#define ATTN_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define ATTN_HOST_DEVICE inline
#endif

namespace attn {

constexpr int kUnitTokens = 64;
constexpr int kHalfUnitTokens = kUnitTokens / 2;

ATTN_HOST_DEVICE int ceil_div(int a, int b) { return (a + b - 1) / b; }
ATTN_HOST_DEVICE int smaller(int a, int b) { return a < b ? a : b; }
ATTN_HOST_DEVICE int larger(int a, int b) { return a > b ? a : b; }
ATTN_HOST_DEVICE int clamp(int64_t x, int low, int high) {
  return x < low ? low : x > high ? high : int(x);
}
ATTN_HOST_DEVICE int count_units(int tokens) {
  return uint32_t(tokens + kUnitTokens - 1) / kUnitTokens;
}
ATTN_HOST_DEVICE int count_pairs(int units) { return uint32_t(units + 1) / 2; }
// How many rows of a unit the first of `tokens` tokens fill.
ATTN_HOST_DEVICE int rows_of(int tokens) { return smaller(larger(tokens, 0), kUnitTokens); }

// A unit's index (see its layout), and how many of its 64 rows are padding. On the chip the padding
// comes first: the TMA box starts `pad` rows before the unit, out of bounds, so those rows arrive
// as zeros and the invalid tokens, which may hold NaN, are never read.
struct Unit {
  uint32_t bits;

  static ATTN_HOST_DEVICE Unit of(int index, int valid_tokens) {
    return {uint32_t(index) << 8 | uint32_t(kUnitTokens - rows_of(valid_tokens))};
  }
  // Unit `index` of a sequence whose tokens from `end` on are invalid.
  static ATTN_HOST_DEVICE Unit before(int end, int index) {
    return of(index, end - index * kUnitTokens);
  }
  // Fills an empty place: all padding, and past the end, so nothing is read or written for it.
  static ATTN_HOST_DEVICE Unit absent(int tokens) { return before(0, count_units(tokens)); }

  ATTN_HOST_DEVICE int index() const { return int(bits >> 8); }
  ATTN_HOST_DEVICE int pad() const { return int(bits & 0xff); }
  ATTN_HOST_DEVICE bool empty() const { return pad() == kUnitTokens; }
};

// What fills 64 rows on the chip: one unit, or two short ones, each at least half padding.
struct Visit {
  Unit unit, partner = {kUnitTokens};

  ATTN_HOST_DEVICE bool paired() const { return !partner.empty(); }
  // How many rows at the start of each half are padding.
  ATTN_HOST_DEVICE int pad(int half) const {
    if (paired()) return (half ? partner.pad() : unit.pad()) - kHalfUnitTokens;
    return clamp(unit.pad() - half * kHalfUnitTokens, 0, kHalfUnitTokens);
  }
};

// A thread block keeps a pair of units of one side, and visits units of the other side.
enum class Side { kQueries, kKeys };

// What every schedule says about the visits of one unit of a pair. The first `shared` visits are
// the same for both, and are loaded once.
struct Visits {
  int count, shared;

  // Visit i, if those that are not shared start `rotation` / 2^32 of the way through, and wrap.
  ATTN_HOST_DEVICE int rotated(int i, uint32_t rotation) const {
    if (i < shared || i >= count) return i;
    const int own = count - shared, moved = i + int(uint64_t(own) * rotation >> 32);
    return moved < count ? moved : moved - own;
  }
};

// Entry [batch, i] of a tensor of lengths, clamped to 0..limit; `limit` if there is no tensor.
ATTN_HOST_DEVICE int read_length(const AttnLengths& lengths, int batch, int i, int limit) {
  if (!lengths.data) return limit;
  const int64_t at = batch * lengths.batch_stride + i * lengths.stride;
  return clamp(lengths.element_bytes == 8 ? static_cast<const int64_t*>(lengths.data)[at]
                                          : static_cast<const int32_t*>(lengths.data)[at],
               0, limit);
}

}  // namespace attn
