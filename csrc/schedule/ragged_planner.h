// Works out what each unit of a ragged video holds and visits. That takes too long for a producer
// between two items, so a small kernel does it for all units first.
#pragma once

#include "schedule/cells.h"
#include "schedule/packed_layout.h"

namespace attn {

// A unit visits a box of the video, and a second box that differs from the first only in w.
struct VideoVisits {
  Box box;
  Span rest;
  int in_box, in_rest;
  bool shared;  // Whether the other member of the pair has the same first box.
};

struct alignas(16) UnitPlan {
  CellUnit unit;
  VideoVisits visits;
};

// `Layout` is that of the visited side.
template <class Layout>
class RaggedPlanner {
 public:
  // `windows` is for use where the plans are made.
  RaggedPlanner(const AttnCall& call, const Video& video, const Windows& windows)
      : layout_(call, video),
        tiles_(ceil_div(layout_.canvas, layout_.tile)),
        windows_(call),
        side_(call.direction == ATTN_FORWARD ? Side::kQueries : Side::kKeys),
        sharing_heads_(side_ == Side::kQueries ? 1 : call.heads / call.kv_heads),
        heads_(windows.table ? call.heads : 1) {
    for (int head = 0; head < heads_; head += sharing_heads_) {
      pairs_ = larger(pairs_, cells_of(head).pairs());
    }
    windows_ = windows;
  }

  const Layout& layout() const { return layout_; }
  // 1 where all have the same window.
  int heads() const { return heads_; }
  // Of the head that has the most. The others end in empty pairs.
  int pairs() const { return pairs_; }
  ATTN_HOST_DEVICE int64_t plans() const { return int64_t(heads_) * pairs_ * 2; }

  // Plans lie in the order [head, pair, member].
  ATTN_HOST_DEVICE UnitPlan plan(uint32_t index) const {
    const int head = index / 2 / pairs_, pair = index / 2 % pairs_, member = index % 2;
    const Cells cells = cells_of(head);
    const CellPart mine = cells.member(pair, member), other = cells.member(pair, 1 - member);
    const Box &cell = mine.cell, box = window_of(head, cell);
    VideoVisits visits{box, {0, 0}, layout_.units_in(box), 0, false};
    if (mine.rows && other.rows) share(visits, window_of(head, other.cell).w);
    const int origin = layout_.video_start + layout_.canvas.flatten(cell.corner());
    return {{origin, cell.h.count, cell.w.count, mine.first, mine.rows, mine.rows}, visits};
  }

 private:
  // Windows shift inward at a border, so the queries of several tiles there see the same keys. Keys
  // are seen alike only along an axis that the window covers, for every head that shares them.
  ATTN_HOST_DEVICE Cells cells_of(int head) const {
    const Extent window = windows_.narrowest(head - head % sharing_heads_, sharing_heads_);
    auto axis = [&](int size, int side, int tiles, int window) {
      const int merged = window >= tiles ? tiles : side_ == Side::kQueries ? window / 2 + 1 : 1;
      return AxisCells::of(size, side, tiles, merged);
    };
    const Extent canvas = layout_.canvas, tile = layout_.tile;
    return {axis(canvas.t, tile.t, tiles_.t, window.t), axis(canvas.h, tile.h, tiles_.h, window.h),
            axis(canvas.w, tile.w, tiles_.w, window.w)};
  }

  // In tokens.
  ATTN_HOST_DEVICE Box window_of(int head, const Box& cell) const {
    const Extent window = smaller(windows_.of(head), tiles_);
    auto axis = [&](Span cell, int size, int side, int tiles, int window) {
      const Span seen = reach(side_, uint32_t(cell.first) / uint32_t(side), window, tiles);
      return Span{seen.first * side, smaller(seen.count * side, size - seen.first * side)};
    };
    const Extent canvas = layout_.canvas, tile = layout_.tile;
    return {axis(cell.t, canvas.t, tile.t, tiles_.t, window.t),
            axis(cell.h, canvas.h, tile.h, tiles_.h, window.h),
            axis(cell.w, canvas.w, tile.w, tiles_.w, window.w)};
  }

  // Puts first what the other member, whose window spans `other` in w, visits too. Cutting a run
  // adds padding, so that is done only where it saves more than it adds.
  ATTN_HOST_DEVICE void share(VideoVisits& visits, Span other) const {
    const Box box = visits.box;
    const int first = larger(box.w.first, other.first);
    const Span overlap{first, smaller(box.w.end(), other.end()) - first};
    if (overlap.count <= 0) return;
    // Both ends of a window move the same way, so the rest lies on one side of the overlap.
    auto rest_of = [&](Span all) {
      return Span{all.first < first ? all.first : overlap.end(), all.count - overlap.count};
    };
    auto count = [&](Span w) { return layout_.units_in(Box{box.t, box.h, w}); };
    const int common = count(overlap), rest = count(rest_of(box.w));
    const int added = 2 * common + rest + count(rest_of(other)) - visits.in_box - count(other);
    if (2 * added > common) return;
    visits = {{box.t, box.h, overlap}, rest_of(box.w), common, rest, true};
  }

  Layout layout_;
  Extent tiles_;
  Windows windows_;
  Side side_;
  int sharing_heads_, heads_, pairs_ = 0;
};

}  // namespace attn
