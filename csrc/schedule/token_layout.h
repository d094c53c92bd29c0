// Which tokens make up a unit, where units never overlap and are read in place.
#pragma once

#include "schedule/extent.h"

namespace attn {

// A unit is a run of 64 consecutive tokens, except on a canvas in raster order. There the first
// `boxes` units are boxes of 64 tokens, numbered in row-major order.
struct TokenLayout {
  int tokens;
  int origin = 0;  // The token at which unit 0 starts. The tokens before it make the last units.
  int boxes = 0;
  Extent box = {1, 1, kUnitTokens};
  Extent grid = {0, 0, 0};

  ATTN_HOST_DEVICE int units() const { return count_units(tokens); }
  ATTN_HOST_DEVICE Unit unit(int index) const { return Unit::before(tokens, index); }
  ATTN_HOST_DEVICE Extent canvas() const { return grid * box; }
  ATTN_HOST_DEVICE Extent corner(int index) const { return grid.unflatten(index) * box; }

  // Of a unit that is a run.
  ATTN_HOST_DEVICE int start(Unit unit) const { return from_origin(unit.index() * kUnitTokens); }

  // The token that belongs to a row on the chip. Padding rows stand for the unit's invalid tokens,
  // which may lie past the end of the sequence.
  ATTN_HOST_DEVICE int token(Unit unit, int row) const {
    if (unit.index() < boxes) {
      return origin + canvas().flatten(corner(unit.index()) + box.unflatten(row));
    }
    return from_origin(unit.index() * kUnitTokens + ((row - unit.pad()) & (kUnitTokens - 1)));
  }

  // The backward keeps what it knows of a query at a place: 64 for each unit, by row on the chip.
  ATTN_HOST_DEVICE int token_at(uint32_t place) const {
    return token(unit(place / kUnitTokens), place % kUnitTokens);
  }

 private:
  ATTN_HOST_DEVICE int from_origin(int i) const {
    return i >= tokens ? i : i + origin < tokens ? i + origin : i + origin - tokens;
  }
};

}  // namespace attn
