// A video's tokens in the order of its tiles, short ones included, with no gaps. A box of tiles is
// then a few runs of consecutive places, and only the end of a run needs padding.
#pragma once

#include "schedule/video.h"

namespace attn {

// A unit here may start at any place, and its index is that place. Text stays where it is.
struct PackedLayout {
  int tokens, video_start;
  Extent canvas, tile;

  // The canvas is in raster order: a video in tile order is one of tiles 1 x 1 x volume. An axis
  // that every window covers becomes a single tile.
  PackedLayout(const AttnCall& call, const Video& video)
      : tokens(call.queries), video_start(video.start), canvas(video.canvas), tile(video.tile) {
    const Extent tiles = ceil_div(canvas, tile), window = Windows(call).narrowest(0, call.heads);
    if (!video.raster) {
      tile = {1, 1, video.tile.volume()};
      canvas = tiles * tile;
      return;
    }
    if (window.t == tiles.t) tile.t = canvas.t;
    if (window.h == tiles.h) tile.h = canvas.h;
    if (window.w == tiles.w) tile.w = canvas.w;
  }

  // Whether every token is at its place already.
  bool in_place() const {
    return tile.w == canvas.w ? tile.t == 1 || tile.h == canvas.h : tile.t == 1 && tile.h == 1;
  }

  ATTN_HOST_DEVICE int units() const { return count_units(tokens); }
  ATTN_HOST_DEVICE int video_units() const { return count_units(canvas.volume()); }
  ATTN_HOST_DEVICE int start(Unit unit) const { return unit.index(); }

  ATTN_HOST_DEVICE int token_at(int place) const {
    uint32_t rest = place - video_start;
    if (rest >= uint32_t(canvas.volume())) return place;
    // Finds the tile on one axis, given how many tokens go with each step along that axis.
    auto locate = [&](int size, int side, uint32_t per_step) {
      const int first = rest / (side * per_step) * side;
      rest -= first * per_step;
      return Span{first, smaller(side, size - first)};
    };
    const Span t = locate(canvas.t, tile.t, canvas.h * canvas.w);
    const Span h = locate(canvas.h, tile.h, t.count * canvas.w);
    const Box found{t, h, locate(canvas.w, tile.w, t.count * h.count)};
    return video_start + canvas.flatten(found.corner() + found.extent().unflatten(rest));
  }

  // How many units cover a box of tiles, which is given in tokens.
  ATTN_HOST_DEVICE int units_in(const Box& box) const {
    const Extent run = longest_run(box);
    return box.t.count / run.t * units_in_slab(box, run, run.t) +
           units_in_slab(box, run, box.t.count % run.t);
  }

  ATTN_HOST_DEVICE Unit unit_in(const Box& box, uint32_t i) const {
    const Extent run = longest_run(box);
    const Span t = locate_part(box.t, run.t, units_in_slab(box, run, run.t), i);
    const Span h = locate_part(box.h, run.h, count_units(t.count * run.h * run.w), i);
    const int area = t.count * h.count;
    const int first = (t.first * canvas.h + t.count * h.first) * canvas.w + area * box.w.first;
    return unit_of({video_start + first, area * run.w}, i);
  }

  ATTN_HOST_DEVICE Unit text_unit(Span valid, int i) const { return unit_of(valid, i); }

 private:
  static ATTN_HOST_DEVICE Unit unit_of(Span run, int i) {
    return Unit::of(run.first + i * kUnitTokens, run.count - i * kUnitTokens);
  }

  // A run is a row of tiles. Rows as wide as the canvas follow each other, and so make one.
  ATTN_HOST_DEVICE Extent longest_run(const Box& box) const {
    const bool wide = box.w.count == canvas.w, high = wide && box.h.count == canvas.h;
    return {high ? box.t.count : tile.t, wide ? box.h.count : tile.h, box.w.count};
  }

  static ATTN_HOST_DEVICE int units_in_slab(const Box& box, Extent run, int depth) {
    return box.h.count / run.h * count_units(depth * run.h * run.w) +
           count_units(depth * (box.h.count % run.h) * run.w);
  }
};

}  // namespace attn
