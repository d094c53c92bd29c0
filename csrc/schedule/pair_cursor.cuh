// Walks the visits of a pair for a producer warp.
#pragma once

#include "hopper/work_queue.cuh"
#include "schedule/pair_steps.h"

namespace attn {

// Each half of the warp follows one member and looks up 16 visits at once, a batch ahead of their
// use, which hides both a schedule's divisions and its loads.
template <class Schedule>
class PairCursor {
  static constexpr int kBatch = 16;

 public:
  __device__ PairCursor(const Schedule& schedule, Work work)
      : schedule_(schedule),
        list_(schedule.list(work.batch, work.head, work.pair, lane_index() / kBatch)),
        kept_(schedule.kept(work.batch, work.pair, lane_index() / kBatch)),
        upcoming_(schedule.visit(list_, lane_index() % kBatch)) {}

  __device__ Unit kept(int member) const { return {uniform(kept_.bits, member * kBatch)}; }

  __device__ PairSteps steps(int units_per_step) const {
    const int shared = uniform(list_.shared);
    return PairSteps::of({uniform(list_.count), shared}, {uniform(list_.count, kBatch), shared},
                         units_per_step);
  }

  // Call it with the first visit of each step, in order.
  __device__ void move_to(int i) {
    if (i % kBatch) return;
    current_ = upcoming_;
    upcoming_ = schedule_.visit(list_, i + kBatch + lane_index() % kBatch);
  }

  __device__ Unit visit(int member, int i) const {
    return {uniform(current_.bits, member * kBatch + i % kBatch)};
  }

 private:
  const Schedule& schedule_;
  typename Schedule::List list_;
  Unit kept_, upcoming_, current_;
};

__device__ __forceinline__ PairSteps uniform(const PairSteps& steps) {
  return {uniform(steps.shared), uniform(steps.first), uniform(steps.second)};
}

}  // namespace attn
