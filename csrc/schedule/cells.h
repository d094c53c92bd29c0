// A cell is a box of tiles that all visit the same tiles. Any 64 of its tokens can make a unit, so
// only its last unit has padding.
#pragma once

#include "schedule/extent.h"

namespace attn {

// Up to 64 tokens of a cell, from its token `first` on in row-major order. As in a Unit, the rows
// on the chip start with the padding, which stands for the invalid and the missing tokens.
struct CellUnit {
  int origin, height, width;  // Of the cell
  int first, present, valid;

  ATTN_HOST_DEVICE int pad() const { return kUnitTokens - valid; }
};

struct CellLayout {
  int tokens;
  Extent canvas;

  // `tokens` for a row that has none.
  ATTN_HOST_DEVICE int token(const CellUnit& unit, int row) const {
    const int i = (row - unit.pad()) & (kUnitTokens - 1);
    const Extent at = Extent{1, unit.height, unit.width}.unflatten(unit.first + i);
    return i < unit.present ? unit.origin + canvas.flatten(at) : tokens;
  }
};

// The cells of one axis, in tokens: one at each end, and `inner` of one tile between them.
struct AxisCells {
  int first, side, inner, last;

  // An end cell has `merged` tiles. If that is all of them, it is the only cell.
  static ATTN_HOST_DEVICE AxisCells of(int size, int side, int tiles, int merged) {
    if (merged >= tiles) return {size, side, 0, 0};
    return {merged * side, side, tiles - 2 * merged, size - (tiles - merged) * side};
  }

  // `count` says how many of something a cell of a given length has.
  template <class Count>
  ATTN_HOST_DEVICE int total(Count count) const {
    return count(first) + inner * count(side) + count(last);
  }

  // The cell that has number `i` of them. `i` becomes its number there.
  template <class Count>
  ATTN_HOST_DEVICE Span locate(int& i, Count count) const {
    if (i < count(first)) return {0, first};
    i -= count(first);
    const int before = smaller(uint32_t(i) / uint32_t(count(side)), inner);
    i -= before * count(side);
    return {first + before * side, before < inner ? side : last};
  }
};

struct CellPart {
  Box cell;
  int first, rows;
};

// A pair lies within a row of cells, so its members' windows differ at most in w.
struct Cells {
  AxisCells t, h, w;

  ATTN_HOST_DEVICE int units_in_row(int area) const {
    return w.total([&](int width) { return count_units(area * width); });
  }
  ATTN_HOST_DEVICE int pairs_in_slab(int depth) const {
    return h.total([&](int height) { return count_pairs(units_in_row(depth * height)); });
  }
  ATTN_HOST_DEVICE int pairs() const {
    return t.total([&](int depth) { return pairs_in_slab(depth); });
  }

  ATTN_HOST_DEVICE CellPart member(int pair, int member) const {
    const bool present = pair < pairs();
    int i = present ? pair : 0;
    const Span deep = t.locate(i, [&](int depth) { return pairs_in_slab(depth); });
    const Span high =
        h.locate(i, [&](int height) { return count_pairs(units_in_row(deep.count * height)); });
    const int area = deep.count * high.count, units = units_in_row(area);
    auto units_in_cell = [&](int width) { return count_units(area * width); };
    // The row's first unit goes last, where it would shift pairs across all inner cells' borders.
    const int shift = units_in_cell(w.first) & ~units_in_cell(w.side) & 1, rank = 2 * i + member;
    i = rank + shift < units ? rank + shift : 0;
    const Span wide = w.locate(i, units_in_cell);
    const int first = i * kUnitTokens;
    return {{deep, high, wide},
            first,
            present && rank < units ? rows_of(area * wide.count - first) : 0};
  }
};

}  // namespace attn
