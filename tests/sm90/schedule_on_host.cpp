// Runs the kernels' schedules on the host, for test_sm90_schedule.py.
#include <vector>

#include "schedule/block_sparse.h"
#include "schedule/pair_steps.h"
#include "schedule/sliding_tile.h"

using namespace attn;

namespace {

// Tokens as a kernel's rows see them: only those that TMA would really load.
std::vector<int> tokens_of(const TokenLayout& layout, Unit unit) {
  std::vector<int> tokens;
  for (int row = unit.pad(); row < kUnitTokens; ++row) tokens.push_back(layout.token(unit, row));
  return tokens;
}

template <Side kSide>
std::vector<Unit> visits_of(const SlidingTileSchedule<kSide>& schedule, int batch, int head,
                            int pair, int member) {
  const auto list = schedule.list(batch, head, pair, member);
  std::vector<Unit> units;
  // The kernels take shared visits from member 0's list.
  for (int i = 0; i <= list.count; ++i) {
    units.push_back(
        schedule.visit(i < list.shared ? schedule.list(batch, head, pair, 0) : list, i));
  }
  return units;
}

template <Side kSide>
std::vector<Unit> visits_of(const BlockSparseSchedule<kSide>& schedule, int batch, int head,
                            int pair, int member) {
  std::vector<Unit> units;
  for (int i = 0; i <= schedule.visited_layout().units(); ++i) {
    const Unit unit = schedule.candidate(batch, i);
    if (schedule.meets(batch, head, schedule.kept(batch, pair, member), unit))
      units.push_back(unit);
  }
  return units;
}

template <class Schedule>
void walk(const Schedule& schedule, int batch, int head, uint8_t* meetings, uint8_t* writes) {
  const TokenLayout &kept = schedule.kept_layout(), &visited = schedule.visited_layout();
  for (int pair = 0; pair < schedule.pairs(); ++pair) {
    for (int member = 0; member < 2; ++member) {
      const Unit unit = schedule.kept(batch, pair, member);
      for (int row = 0; row < kUnitTokens; ++row) {
        if (kept.token(unit, row) < kept.tokens) ++writes[kept.token(unit, row)];
      }
      const std::vector<int> rows = tokens_of(kept, unit);
      for (Unit other : visits_of(schedule, batch, head, pair, member)) {
        for (int column : tokens_of(visited, other)) {
          for (int row : rows) ++meetings[int64_t(row) * visited.tokens + column];
        }
      }
    }
  }
}

template <Side kSide>
void walk_side(const AttnCall& call, int batch, int head, uint8_t* meetings, uint8_t* writes) {
  if (call.op == ATTN_SLIDING_TILE) {
    walk(SlidingTileSchedule<kSide>(call), batch, head, meetings, writes);
  } else {
    walk(BlockSparseSchedule<kSide>(call, nullptr), batch, head, meetings, writes);
  }
}

}  // namespace

// Counts how often each kept token meets each visited token, and how often its result is written.
extern "C" void count_meetings(const AttnCall* call, int batch, int head, uint8_t* meetings,
                               uint8_t* writes) {
  (call->direction == ATTN_FORWARD ? walk_side<Side::kQueries>
                                   : walk_side<Side::kKeys>)(*call, batch, head, meetings, writes);
}

// Whether each member finds every step of its own in the ring slot that the producer gave it.
extern "C" bool ring_orders_agree(int shared, int first, int second, int units_per_step) {
  const PairSteps steps = PairSteps::of({first, shared}, {second, shared}, units_per_step);
  std::vector<std::pair<int, int>> slots;
  for (int step = -1; step <= steps.longest(); ++step) {
    for (int member = 0; member < 2; ++member) {
      if (steps.loads(member, step)) slots.emplace_back(step, steps.audience(member, step));
    }
  }
  for (int member = 0; member < 2; ++member) {
    const StepOrder order(steps, member);
    const int visits = member ? second : first;
    if (order.slots() != int(slots.size()) || order.mine != ceil_div(visits, units_per_step)) {
      return false;
    }
    if (smaller(order.shared * units_per_step, larger(first, second)) > shared) return false;
    for (int step = 0; step < order.mine; ++step) {
      if (slots.at(order.place(step)) != std::pair(step, order.audience(step))) return false;
    }
  }
  return true;
}
