// Runs the kernels' schedules on the host, for test_sm90_schedule.py.
#include <vector>

#include "schedule/block_sparse.h"
#include "schedule/even_tiles.h"
#include "schedule/padded_layout.h"
#include "schedule/pair_steps.h"
#include "schedule/ragged_tiles.h"

using namespace attn;

namespace {

// The tokens that TMA would really load.
std::vector<int> tokens_of(const TokenLayout& layout, Visit visit) {
  std::vector<int> tokens;
  for (int row = 0; row < kUnitTokens; ++row) {
    const int half = row / kHalfUnitTokens, within = row % kHalfUnitTokens;
    if (within < visit.pad(half)) continue;
    if (visit.paired()) {
      tokens.push_back(layout.start(half ? visit.partner : visit.unit) + within - visit.pad(half));
    } else if (visit.unit.index() < layout.boxes) {
      tokens.push_back(layout.token(visit.unit, row));
    } else {
      tokens.push_back(layout.start(visit.unit) + row - visit.unit.pad());
    }
  }
  return tokens;
}

std::vector<int> tokens_of(const PackedLayout& layout, Visit visit) {
  std::vector<int> tokens;
  for (int i = 0; i < kUnitTokens - visit.unit.pad(); ++i) {
    const int place = layout.start(visit.unit) + i;
    tokens.push_back(layout.in_place() ? place : layout.token_at(place));
  }
  return tokens;
}

// The tokens that the 8-bit forward finds in a visit's halves, each of which was stored from a
// candidate. Counts a row that was stored as padding as token 0.
template <class Schedule>
std::vector<int> quantized_tokens_of(const Schedule& schedule, int batch, Visit visit) {
  std::vector<int> tokens;
  for (int half = 0; half < 2; ++half) {
    const int index = (half && visit.paired() ? visit.partner : visit.unit).index();
    for (int within = visit.pad(half); within < kHalfUnitTokens; ++within) {
      const Unit stored = schedule.candidate(batch, index);
      const int row = (half || visit.paired()) * kHalfUnitTokens + within;
      const bool valid = index < schedule.visited_layout().units() && row >= stored.pad();
      tokens.push_back(valid ? schedule.visited_layout().token(stored, row) : 0);
    }
  }
  return tokens;
}

// What block_lists.cuh does, by one thread.
template <Side kSide>
void build_lists(const BlockSparseSchedule<kSide>& schedule, int batch, int head) {
  for (int i = 0; i < 2 * schedule.pairs(); ++i) {
    const int pair = i / 2, member = i % 2;
    const int64_t slot = schedule.slot_of(batch, head, pair, member);
    Unit* next = schedule.units_of(slot);
    int sizes[kSections] = {};
    for (int section = 0; section < kSections; ++section) {
      for (int index = 0; index <= schedule.visited_layout().units(); ++index) {
        const Unit unit = schedule.candidate(batch, index);
        auto met = [&](int by) {
          return schedule.meets(batch, head, schedule.kept(batch, head, pair, by), unit);
        };
        if (!met(member) || schedule.section_of(unit, met(1 - member)) != section) continue;
        *next++ = unit;
        ++sizes[section];
      }
    }
    schedule.header_of(slot) = ListHeader::of(sizes);
  }
}

template <class Schedule, class TokensOf>
void walk(const Schedule& schedule, int batch, int head, int first_head, Span watched,
          uint8_t* meetings, uint8_t* writes, TokensOf tokens_of) {
  const auto& kept = schedule.kept_layout();
  const auto& visited = schedule.visited_layout();
  for (int pair = 0; pair < schedule.pairs(); ++pair) {
    for (int member = 0; member < 2; ++member) {
      // The backward loads its keys for the first head of a group, and writes after the last.
      const auto loaded = schedule.kept(batch, first_head, pair, member);
      const auto written = schedule.kept(batch, head, pair, member);
      std::vector<int> rows;
      for (int row = 0; row < kUnitTokens; ++row) {
        if (kept.token(written, row) < kept.tokens) ++writes[kept.token(written, row)];
        const int at = kept.token(loaded, row) - watched.first;
        if (row >= loaded.pad() && at >= 0 && at < watched.count) rows.push_back(at);
      }
      if (rows.empty()) continue;
      const auto own = schedule.list(batch, head, pair, member);
      // As the kernels do, take shared visits from member 0, and go one past the end.
      for (int i = 0; i <= own.count; ++i) {
        const auto list = i < own.shared ? schedule.list(batch, head, pair, 0) : own;
        for (int column : tokens_of(schedule.visit(list, list.rotated(i, 0xb0000000)))) {
          for (int row : rows) ++meetings[int64_t(row) * visited.tokens + column];
        }
      }
    }
  }
}

template <Side kSide, class Layout = PackedLayout, class Run>
void with_schedule(const AttnCall& call, int batch, int head, Run run) {
  if (call.op == ATTN_SLIDING_TILE) {
    const Video video(call);
    if (video.even()) return run(EvenTileSchedule<kSide>(call, video, Windows(call)));
    const RaggedPlanner<Layout> planner(call, video, Windows(call));
    std::vector<UnitPlan> plans;
    for (int i = 0; i < planner.plans(); ++i) plans.push_back(planner.plan(i));
    return run(RaggedTileSchedule<kSide, Layout>(call, video, planner, plans.data()));
  }
  std::vector<ListHeader> storage(
      BlockSparseSchedule<kSide>::storage_bytes(call) / sizeof(ListHeader) + 1);
  const BlockSparseSchedule<kSide> schedule(call, storage.data());
  build_lists(schedule, batch, head);
  run(schedule);
}

template <class Run>
void with_either_side(const AttnCall& call, int batch, int head, Run run) {
  if (call.direction == ATTN_FORWARD) return with_schedule<Side::kQueries>(call, batch, head, run);
  with_schedule<Side::kKeys>(call, batch, head, run);
}

}  // namespace

// Counts how often each of `count` kept tokens from `first` on meets each visited token, and how
// often every kept token's result is written.
extern "C" void count_meetings(const AttnCall* call, int batch, int head, int first, int count,
                               uint8_t* meetings, uint8_t* writes) {
  const int group = call->direction == ATTN_FORWARD ? 1 : call->heads / call->kv_heads;
  with_either_side(*call, batch, head, [&](const auto& schedule) {
    walk(schedule, batch, head, head - head % group, {first, count}, meetings, writes,
         [&](Visit visit) { return tokens_of(schedule.visited_layout(), visit); });
  });
}

extern "C" void count_meetings_in_8_bits(const AttnCall* call, int batch, int head, int first, int count,
                               uint8_t* meetings, uint8_t* writes) {
  with_schedule<Side::kQueries, PaddedLayout>(*call, batch, head, [&](const auto& schedule) {
    walk(schedule, batch, head, head, {first, count}, meetings, writes,
         [&](Visit visit) { return quantized_tokens_of(schedule, batch, visit); });
  });
}

// How many blocks of 64 x 64 scores a head takes the time of. A pair lasts as its longer list does.
extern "C" int count_blocks(const AttnCall* call, int head) {
  int blocks = 0;
  with_either_side(*call, 0, head, [&](const auto& schedule) {
    for (int pair = 0; pair < schedule.pairs(); ++pair) {
      auto visits = [&](int member) { return schedule.list(0, head, pair, member).count; };
      blocks += 2 * larger(visits(0), visits(1));
    }
  });
  return blocks;
}

// Whether each member finds every step of its own in the ring slot that the producer gave it.
extern "C" bool ring_orders_agree(int shared, int first, int second, int visits_per_step) {
  const PairSteps steps = PairSteps::of({first, shared}, {second, shared}, visits_per_step);
  std::vector<std::pair<int, int>> slots;
  for (int step = 0; step <= steps.longest(); ++step) {
    for (int member = 0; member < 2; ++member) {
      if (steps.loads(member, step)) slots.emplace_back(step, steps.audience(member, step));
    }
  }
  for (int member = 0; member < 2; ++member) {
    const StepOrder order(steps, member);
    const int visits = member ? second : first;
    if (order.slots() != int(slots.size()) || order.mine != ceil_div(visits, visits_per_step)) {
      return false;
    }
    if (smaller(order.shared * visits_per_step, larger(first, second)) > shared) return false;
    for (int step = 0; step < order.mine; ++step) {
      if (slots.at(order.place(step)) != std::pair(step, order.audience(step))) return false;
    }
  }
  return true;
}
