// A video's tokens in the order of its tiles, each of which starts a new unit. Unlike packed order,
// it gives every token one unit, whoever visits it.
#pragma once

#include "schedule/packed_layout.h"

namespace attn {

// The text's units follow the video's.
struct PaddedLayout {
  int tokens, video_start;
  Extent canvas, tile;

  PaddedLayout(const AttnCall& call, const Video& video) {
    const PackedLayout packed(call, video);
    tokens = packed.tokens, video_start = packed.video_start;
    canvas = packed.canvas, tile = packed.tile;
    video_units_ = units_in(whole());
  }

  ATTN_HOST_DEVICE int video_units() const { return video_units_; }
  ATTN_HOST_DEVICE int units() const {
    return video_units_ + count_units(tokens - canvas.volume());
  }

  // How many units a box of tiles has, which is given in tokens.
  ATTN_HOST_DEVICE int units_in(const Box& box) const {
    return over_tiles(box.t.count, tile.t, [&](int depth) { return units_in_slab(box, depth); });
  }

  ATTN_HOST_DEVICE Unit unit_in(const Box& box, uint32_t i) const {
    const Box found = tile_of(box, i);
    const int depth = found.t.count, area = depth * found.h.count;
    const Extent before = found.corner() / tile;
    const int first = before.t * units_in_slab(whole(), tile.t) +
                      before.h * units_in_row(canvas.w, depth * tile.h) +
                      before.w * count_units(area * tile.w);
    return Unit::of(first + i, area * found.w.count - i * kUnitTokens);
  }

  ATTN_HOST_DEVICE Unit text_unit(Span valid, int i) const {
    return Unit::of(video_units_ + i, valid.count - i * kUnitTokens);
  }

  ATTN_HOST_DEVICE Unit unit(int index, Span valid_text) const {
    if (index >= video_units_) return text_unit(valid_text, index - video_units_);
    uint32_t i = index;
    const int volume = tile_of(whole(), i).extent().volume();
    return Unit::of(index, volume - i * kUnitTokens);
  }

  // Of a row that is not padding.
  ATTN_HOST_DEVICE int token(Unit unit, int row) const {
    uint32_t i = unit.index();
    if (unit.index() >= video_units_) {
      const int text_start = video_start ? 0 : canvas.volume();
      return text_start + (i - video_units_) * kUnitTokens + row - unit.pad();
    }
    const Box found = tile_of(whole(), i);
    const Extent within = found.extent().unflatten(i * kUnitTokens + row - unit.pad());
    return video_start + canvas.flatten(found.corner() + within);
  }

 private:
  ATTN_HOST_DEVICE Box whole() const { return {{0, canvas.t}, {0, canvas.h}, {0, canvas.w}}; }

  // Adds up `count(length)` over the tiles along `size` tokens. Only the last may be short.
  template <class Count>
  static ATTN_HOST_DEVICE int over_tiles(uint32_t size, uint32_t side, Count count) {
    return size / side * count(side) + count(size % side);
  }
  ATTN_HOST_DEVICE int units_in_row(int width, int area) const {
    return over_tiles(width, tile.w, [&](int length) { return count_units(area * length); });
  }
  ATTN_HOST_DEVICE int units_in_slab(const Box& box, int depth) const {
    return over_tiles(box.h.count, tile.h,
                      [&](int height) { return units_in_row(box.w.count, depth * height); });
  }

  // The tile that has unit `i` of a box. `i` becomes its number there.
  ATTN_HOST_DEVICE Box tile_of(const Box& box, uint32_t& i) const {
    const Span t = locate_part(box.t, tile.t, units_in_slab(box, tile.t), i);
    const Span h = locate_part(box.h, tile.h, units_in_row(box.w.count, t.count * tile.h), i);
    return {t, h, locate_part(box.w, tile.w, count_units(t.count * h.count * tile.w), i)};
  }

  int video_units_;
};

}  // namespace attn
