// The sliding_tile schedule. In either token order the video's units form a 3-D grid, in which a
// window is a box, so visits are computed and never stored.
#pragma once

#include <numeric>

#include "schedule/token_layout.h"

namespace attn {

struct TileRange {
  int first, count;
};

// The tiles that queries in tile `at` see, on an axis of `tiles` tiles.
ATTN_HOST_DEVICE TileRange tiles_seen_from(int at, int window, int tiles) {
  return {clamp(at - window / 2, 0, tiles - window), window};
}

// The tiles whose queries see tile `at`.
ATTN_HOST_DEVICE TileRange tiles_that_see(int at, int window, int tiles) {
  const int first = at < window ? 0 : at - window + 1 + window / 2;
  const int last = at >= tiles - window ? tiles - 1 : at + window / 2;
  return {first, last - first + 1};
}

template <Side kSide>
class SlidingTileSchedule {
 public:
  static constexpr bool kPairsShortUnits = false;

  // A box of video units, then text units.
  struct List : Visits {
    int origin;
    Extent extent;
    int end;  // Of the valid tokens.
  };

  explicit SlidingTileSchedule(const AttnCall& call)
      : layout_{call.queries},
        windows_(call.sliding_tile.windows),
        text_len_(call.sliding_tile.text_len) {
    const AttnSlidingTile& op = call.sliding_tile;
    const Extent canvas{op.canvas[0], op.canvas[1], op.canvas[2]};
    const Extent tile{op.tile[0], op.tile[1], op.tile[2]};
    tiles_ = canvas / tile;
    video_units_ = canvas.volume() / kUnitTokens;
    text_pairs_ = ceil_div(layout_.units() - video_units_, 2);
    tile_units_ = {1, 1, tile.volume() / kUnitTokens};
    if (op.raster) {
      const int w = std::gcd(tile.w, kUnitTokens), h = std::gcd(tile.h, kUnitTokens / w);
      const Extent box{kUnitTokens / (h * w), h, w};
      layout_ = {call.queries, video_units_, box, canvas / box};
      tile_units_ = tile / box;
    }
    grid_ = tiles_ * tile_units_;
  }

  ATTN_HOST_DEVICE const TokenLayout& kept_layout() const { return layout_; }
  ATTN_HOST_DEVICE const TokenLayout& visited_layout() const { return layout_; }
  ATTN_HOST_DEVICE int pairs() const { return text_pairs_ + ceil_div(video_units_, 2); }

  // Text comes first because it visits everything. Video follows tile by tile.
  ATTN_HOST_DEVICE Unit kept(int batch, int pair, int member) const {
    if (pair < text_pairs_) {
      return Unit::before(end_of(kSide, batch), video_units_ + 2 * pair + member);
    }
    const int rank = 2 * (pair - text_pairs_) + member;
    if (rank >= video_units_) return Unit::absent(layout_.tokens);
    const Extent within = tile_units_.unflatten(rank % tile_units_.volume());
    return layout_.unit(grid_.flatten(tile_of(rank) * tile_units_ + within));
  }

  ATTN_HOST_DEVICE List list(int batch, int head, int pair, int member) const {
    List mine = unshared_list(batch, head, pair, member);
    const List other = unshared_list(batch, head, pair, 1 - member);
    const bool same = mine.count == other.count && mine.origin == other.origin &&
                      mine.extent.h == other.extent.h && mine.extent.w == other.extent.w;
    mine.shared = same ? mine.count : 0;
    return mine;
  }

  ATTN_HOST_DEVICE Visit visit(const List& list, int i) const {
    if (i >= list.count) return {Unit::absent(layout_.tokens)};
    const int video = list.extent.volume();
    if (i >= video) return {Unit::before(list.end, video_units_ + i - video)};
    return {layout_.unit(list.origin + grid_.flatten(list.extent.unflatten(i)))};
  }

 private:
  static constexpr Side kVisitedSide = kSide == Side::kQueries ? Side::kKeys : Side::kQueries;

  // Padded text still asks; it is only never seen.
  ATTN_HOST_DEVICE int end_of(Side side, int batch) const {
    if (side == Side::kQueries) return layout_.tokens;
    const int video = video_units_ * kUnitTokens;
    return video + read_length(text_len_, batch, 0, layout_.tokens - video);
  }

  ATTN_HOST_DEVICE Extent tile_of(int rank) const {
    return tiles_.unflatten(rank / tile_units_.volume());
  }

  static ATTN_HOST_DEVICE TileRange reach(int at, int window, int tiles) {
    return kSide == Side::kQueries ? tiles_seen_from(at, window, tiles)
                                   : tiles_that_see(at, window, tiles);
  }

  ATTN_HOST_DEVICE List unshared_list(int batch, int head, int pair, int member) const {
    List list{{0, 0}, 0, grid_, end_of(kVisitedSide, batch)};
    if (kept(batch, pair, member).empty()) return list;
    if (pair >= text_pairs_) {
      const Extent at = tile_of(2 * (pair - text_pairs_) + member);
      const int32_t* window = windows_ + 3 * head;
      const TileRange t = reach(at.t, window[0], tiles_.t), h = reach(at.h, window[1], tiles_.h),
                      w = reach(at.w, window[2], tiles_.w);
      list.origin = grid_.flatten(Extent{t.first, h.first, w.first} * tile_units_);
      list.extent = Extent{t.count, h.count, w.count} * tile_units_;
    }
    list.count = list.extent.volume() + count_units(list.end) - video_units_;
    return list;
  }

  TokenLayout layout_;
  const int32_t* windows_;
  AttnLengths text_len_;
  Extent tiles_, tile_units_, grid_;
  int video_units_, text_pairs_;
};

}  // namespace attn
