// The sliding_tile schedule for any canvas and tile. The visited side is a copy in the order of the
// tiles, and the kept side is cut into cells.
#pragma once

#include "schedule/ragged_planner.h"

namespace attn {

template <Side kSide, class Layout = PackedLayout>
class RaggedTileSchedule {
 public:
  using Kept = CellUnit;
  static constexpr bool kPairsShortUnits = false, kPacked = true;

  // The first box of VideoVisits, the text, and the second box.
  struct List : Visits {
    Box box;
    Span rest;
    int in_box, text_tokens;
  };

  // `plans` holds the planner's.
  RaggedTileSchedule(const AttnCall& call, const Video& video, const RaggedPlanner<Layout>& planner,
                     const UnitPlan* plans)
      : visited_(planner.layout()),
        kept_{call.queries, visited_.canvas},
        plans_(plans),
        text_len_(call.sliding_tile.text_len),
        text_{video.text_start, video.text_tokens},
        text_pairs_(count_pairs(count_units(video.text_tokens))),
        video_pairs_(planner.pairs()),
        pairs_between_heads_(planner.heads() > 1 ? video_pairs_ : 0) {}

  ATTN_HOST_DEVICE const CellLayout& kept_layout() const { return kept_; }
  ATTN_HOST_DEVICE const Layout& visited_layout() const { return visited_; }
  ATTN_HOST_DEVICE int pairs() const { return text_pairs_ + video_pairs_; }

  // Text comes first because it visits everything.
  ATTN_HOST_DEVICE CellUnit kept(int batch, int head, int pair, int member) const {
    if (pair >= text_pairs_) return plan_of(head, pair, member).unit;
    const int first = (2 * pair + member) * kUnitTokens;
    const int present = rows_of(text_.count - first);
    const int valid = rows_of(valid_text(kSide, batch) - first);
    return {text_.first + first, 1, kUnitTokens, 0, present, valid};
  }

  ATTN_HOST_DEVICE List list(int batch, int head, int pair, int member) const {
    const Extent all = visited_.canvas;
    const VideoVisits video = pair >= text_pairs_
                                  ? plan_of(head, pair, member).visits
                                  : VideoVisits{{{0, all.t}, {0, all.h}, {0, all.w}},
                                                {0, 0},
                                                visited_.video_units(),
                                                0,
                                                kept(batch, head, pair, 1).valid > 0};
    const int text = valid_text(kVisitedSide, batch), common = video.in_box + count_units(text);
    const int count = kept(batch, head, pair, member).valid ? common + video.in_rest : 0;
    return {{count, video.shared ? common : 0}, video.box, video.rest, video.in_box, text};
  }

  ATTN_HOST_DEVICE Visit visit(const List& list, int i) const {
    if (i >= list.count) return {Unit::of(0, 0)};
    const int text = list.in_box, rest = text + count_units(list.text_tokens);
    if (i >= text && i < rest)
      return {visited_.text_unit({text_.first, list.text_tokens}, i - text)};
    const Box box{list.box.t, list.box.h, i < text ? list.box.w : list.rest};
    return {visited_.unit_in(box, i < text ? i : i - rest)};
  }

  ATTN_HOST_DEVICE Unit candidate(int batch, int index) const {
    return visited_.unit(index, {text_.first, valid_text(kVisitedSide, batch)});
  }

 private:
  static constexpr Side kVisitedSide = kSide == Side::kQueries ? Side::kKeys : Side::kQueries;

  ATTN_HOST_DEVICE const UnitPlan& plan_of(int head, int pair, int member) const {
    return plans_[uint32_t(head * pairs_between_heads_ + pair - text_pairs_) * 2 + member];
  }

  // Padded text still asks; it is only never seen.
  ATTN_HOST_DEVICE int valid_text(Side side, int batch) const {
    return side == Side::kQueries ? text_.count : read_length(text_len_, batch, 0, text_.count);
  }

  Layout visited_;
  CellLayout kept_;
  const UnitPlan* plans_;
  AttnLengths text_len_;
  Span text_;
  int text_pairs_, video_pairs_, pairs_between_heads_;
};

}  // namespace attn
