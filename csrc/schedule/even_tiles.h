// The sliding_tile schedule for whole tiles of whole units, which are read in place. In either
// token order the video's units form a 3-D grid, in which a window is a box.
#pragma once

#include <numeric>

#include "schedule/token_layout.h"
#include "schedule/video.h"

namespace attn {

template <Side kSide>
class EvenTileSchedule {
 public:
  using Kept = Unit;
  static constexpr bool kPairsShortUnits = false, kPacked = false;

  // A box of video units, the text units, and a second box that differs from the first only in w.
  struct List : Visits {
    int origin;
    Extent extent;
    int end;  // Of the valid tokens.
    int rest_origin, rest_width;
  };

  EvenTileSchedule(const AttnCall& call, const Video& video, const Windows& windows)
      : layout_{call.queries, video.start},
        windows_(windows),
        text_len_(call.sliding_tile.text_len) {
    const Extent canvas = video.canvas, tile = video.tile;
    tiles_ = canvas / tile;
    video_units_ = canvas.volume() / kUnitTokens;
    text_pairs_ = ceil_div(layout_.units() - video_units_, 2);
    tile_units_ = {1, 1, tile.volume() / kUnitTokens};
    if (video.raster) {
      const int w = std::gcd(tile.w, kUnitTokens), h = std::gcd(tile.h, kUnitTokens / w);
      const Extent box{kUnitTokens / (h * w), h, w};
      layout_ = {call.queries, video.start, video_units_, box, canvas / box};
      tile_units_ = tile / box;
    }
    grid_ = tiles_ * tile_units_;
  }

  ATTN_HOST_DEVICE const TokenLayout& kept_layout() const { return layout_; }
  ATTN_HOST_DEVICE const TokenLayout& visited_layout() const { return layout_; }
  ATTN_HOST_DEVICE int pairs() const { return text_pairs_ + ceil_div(video_units_, 2); }

  // Text comes first because it visits everything. Video follows tile by tile.
  ATTN_HOST_DEVICE Unit kept(int batch, int /*head*/, int pair, int member) const {
    if (pair < text_pairs_) {
      return Unit::before(end_of(kSide, batch), video_units_ + 2 * pair + member);
    }
    const int rank = 2 * (pair - text_pairs_) + member;
    if (rank >= video_units_) return Unit::absent(layout_.tokens);
    const Extent within = tile_units_.unflatten(rank % tile_units_.volume());
    return layout_.unit(grid_.flatten(tile_of(rank) * tile_units_ + within));
  }

  // Members in different tiles of one row share the overlap of their windows.
  ATTN_HOST_DEVICE List list(int batch, int head, int pair, int member) const {
    List mine = unshared_list(batch, head, pair, member);
    const List other = unshared_list(batch, head, pair, 1 - member);
    const int first = larger(mine.origin, other.origin);
    const int width = smaller(mine.origin + mine.extent.w, other.origin + other.extent.w) - first;
    if (mine.count && other.count && width > 0 && mine.extent.t == other.extent.t &&
        mine.extent.h == other.extent.h) {
      // Both ends of a window move the same way, so the rest lies on one side of the overlap.
      mine.rest_origin = mine.origin < first ? mine.origin : first + width;
      mine.rest_width = mine.extent.w - width;
      mine.origin = first;
      mine.extent.w = width;
      mine.shared = mine.count - mine.extent.t * mine.extent.h * mine.rest_width;
    }
    return mine;
  }

  ATTN_HOST_DEVICE Visit visit(const List& list, int i) const {
    if (i >= list.count) return {Unit::absent(layout_.tokens)};
    const int text = list.extent.volume(), rest = text + count_units(list.end) - video_units_;
    if (i >= text && i < rest) return {Unit::before(list.end, video_units_ + i - text)};
    const Extent box{list.extent.t, list.extent.h, i < text ? list.extent.w : list.rest_width};
    const Extent at = box.unflatten(i < text ? i : i - rest);
    return {layout_.unit((i < text ? list.origin : list.rest_origin) + grid_.flatten(at))};
  }

  ATTN_HOST_DEVICE Unit candidate(int batch, int index) const {
    return Unit::before(end_of(kVisitedSide, batch), index);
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

  ATTN_HOST_DEVICE List unshared_list(int batch, int head, int pair, int member) const {
    List list{{0, 0}, 0, grid_, end_of(kVisitedSide, batch), 0, 0};
    if (kept(batch, head, pair, member).empty()) return list;
    if (pair >= text_pairs_) {
      const Extent at = tile_of(2 * (pair - text_pairs_) + member);
      const Extent window = windows_.of(head);
      const Box box{reach(kSide, at.t, window.t, tiles_.t), reach(kSide, at.h, window.h, tiles_.h),
                    reach(kSide, at.w, window.w, tiles_.w)};
      list.origin = grid_.flatten(box.corner() * tile_units_);
      list.extent = box.extent() * tile_units_;
    }
    list.count = list.extent.volume() + count_units(list.end) - video_units_;
    return list;
  }

  TokenLayout layout_;
  Windows windows_;
  AttnLengths text_len_;
  Extent tiles_, tile_units_, grid_;
  int video_units_, text_pairs_;
};

}  // namespace attn
