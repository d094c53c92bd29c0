// How many steps each member of a pair takes, and the order in which those steps fill a ring: the
// shared steps first, then the members' own steps in alternation.
#pragma once

#include "schedule/unit.h"

namespace attn {

// Who reads a slot: member 0, member 1, or both.
constexpr int kBoth = 2;

// The producer's view.
struct PairSteps {
  int shared, first, second;

  // A step that is only partly shared counts as a member's own.
  static ATTN_HOST_DEVICE PairSteps of(Visits first, Visits second, int visits_per_step) {
    const bool identical = first.shared == first.count && first.shared == second.count;
    const int steps = ceil_div(first.count, visits_per_step);
    return {identical ? steps : first.shared / visits_per_step, steps,
            ceil_div(second.count, visits_per_step)};
  }

  ATTN_HOST_DEVICE int longest() const { return larger(first, second); }
  // Member 0 does the loading for shared steps.
  ATTN_HOST_DEVICE bool loads(int member, int step) const {
    return member ? step >= shared && step < second : step < first;
  }
  ATTN_HOST_DEVICE int audience(int member, int step) const {
    return step < shared ? kBoth : member;
  }
};

// One member's view.
struct StepOrder {
  int member, shared, mine, other;

  ATTN_HOST_DEVICE StepOrder(PairSteps steps, int member)
      : member(member),
        shared(steps.shared),
        mine(member ? steps.second : steps.first),
        other(member ? steps.first : steps.second) {}

  ATTN_HOST_DEVICE int audience(int step) const { return step < shared ? kBoth : member; }
  ATTN_HOST_DEVICE int place(int step) const {
    return step + larger(smaller(step + member, other) - shared, 0);
  }
  ATTN_HOST_DEVICE int slots() const { return mine + other - shared; }
};

}  // namespace attn
