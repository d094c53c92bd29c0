// What the two sliding_tile schedules share: the video's shape, and its windows.
#pragma once

#include "schedule/extent.h"

namespace attn {

// The tiles that queries in tile `at` see, on an axis of `tiles` tiles.
ATTN_HOST_DEVICE Span tiles_seen_from(int at, int window, int tiles) {
  return {clamp(at - window / 2, 0, tiles - window), window};
}

// The tiles whose queries see tile `at`.
ATTN_HOST_DEVICE Span tiles_that_see(int at, int window, int tiles) {
  const int first = at < window ? 0 : at - window + 1 + window / 2;
  const int last = at >= tiles - window ? tiles - 1 : at + window / 2;
  return {first, last - first + 1};
}

// The tiles that a kept tile visits.
ATTN_HOST_DEVICE Span reach(Side kept, int at, int window, int tiles) {
  return kept == Side::kQueries ? tiles_seen_from(at, window, tiles)
                                : tiles_that_see(at, window, tiles);
}

// Each head's window, in tiles. Only windows that differ need a table on the device.
struct Windows {
  Extent first;
  const Extent* table = nullptr;

  // For use on the host.
  explicit Windows(const AttnCall& call) {
    const Extent* all = reinterpret_cast<const Extent*>(call.sliding_tile.windows);
    first = all[0];
    for (int head = 1; head < call.heads && !table; ++head) {
      if (!(all[head] == first)) table = all;
    }
  }

  ATTN_HOST_DEVICE Extent of(int head) const { return table ? table[head] : first; }

  // On each axis, the narrowest among `count` heads from `head` on.
  ATTN_HOST_DEVICE Extent narrowest(int head, int count) const {
    Extent found = of(head);
    for (int i = 1; table && i < count; ++i) found = smaller(found, table[head + i]);
    return found;
  }
};

struct Video {
  Extent canvas, tile;
  bool raster;
  int start, text_start, text_tokens;

  explicit Video(const AttnCall& call) {
    const AttnSlidingTile& op = call.sliding_tile;
    canvas = {op.canvas[0], op.canvas[1], op.canvas[2]};
    tile = {op.tile[0], op.tile[1], op.tile[2]};
    raster = op.raster;
    text_tokens = call.queries - canvas.volume();
    start = op.text_first ? text_tokens : 0;
    text_start = op.text_first ? 0 : canvas.volume();
  }

  // Whether all tiles are whole, and made of whole units.
  bool even() const { return tile.volume() % kUnitTokens == 0 && canvas / tile * tile == canvas; }
};

}  // namespace attn
