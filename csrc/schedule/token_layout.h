// Which tokens make up a unit.
#pragma once

#include "schedule/unit.h"

namespace attn {

struct Extent {
  int t, h, w;

  ATTN_HOST_DEVICE int volume() const { return t * h * w; }
  ATTN_HOST_DEVICE int flatten(Extent at) const { return (at.t * h + at.h) * w + at.w; }
  ATTN_HOST_DEVICE Extent unflatten(uint32_t i) const {
    const uint32_t row = i / uint32_t(w), plane = row / uint32_t(h);
    return {int(plane), int(row - plane * h), int(i - row * w)};
  }
};

ATTN_HOST_DEVICE Extent operator+(Extent a, Extent b) { return {a.t + b.t, a.h + b.h, a.w + b.w}; }
ATTN_HOST_DEVICE Extent operator*(Extent a, Extent b) { return {a.t * b.t, a.h * b.h, a.w * b.w}; }
ATTN_HOST_DEVICE Extent operator/(Extent a, Extent b) { return {a.t / b.t, a.h / b.h, a.w / b.w}; }

// A unit is a run of 64 consecutive tokens, except on a canvas in raster order. There the first
// `boxes` units are boxes of 64 tokens, numbered in row-major order.
struct TokenLayout {
  int tokens;
  int boxes = 0;
  Extent box = {1, 1, kUnitTokens};
  Extent grid = {0, 0, 0};

  ATTN_HOST_DEVICE int units() const { return count_units(tokens); }
  ATTN_HOST_DEVICE Unit unit(int index) const { return Unit::before(tokens, index); }
  ATTN_HOST_DEVICE Extent canvas() const { return grid * box; }
  ATTN_HOST_DEVICE Extent corner(int index) const { return grid.unflatten(index) * box; }

  // The token that belongs to a row on the chip. Padding rows stand for the unit's invalid tokens,
  // which may lie past the end of the sequence.
  ATTN_HOST_DEVICE int token(Unit unit, int row) const {
    if (unit.index() < boxes) return canvas().flatten(corner(unit.index()) + box.unflatten(row));
    return unit.index() * kUnitTokens + ((row - unit.pad()) & (kUnitTokens - 1));
  }
};

}  // namespace attn
