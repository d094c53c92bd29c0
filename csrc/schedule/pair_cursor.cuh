// Walks the visits of a pair for a producer warp.
#pragma once

#include "hopper/work_queue.cuh"
#include "schedule/pair_steps.h"

namespace attn {

// Each half of the warp follows one member and looks up 16 steps at once, a batch ahead of their
// use, which hides both a schedule's divisions and its loads.
template <class Schedule, int kVisitsPerStep>
class PairCursor {
  static constexpr int kBatch = 16;

 public:
  // It follows visit `part` of every step. See Visits::rotated for `rotation`.
  __device__ PairCursor(const Schedule& schedule, Work work, int part, uint32_t rotation)
      : schedule_(schedule),
        list_(schedule.list(work.batch, work.head, work.pair, lane_index() / kBatch)),
        part_(part),
        rotation_(rotation),
        upcoming_(look_up(0)) {}

  __device__ PairSteps steps() const {
    const int shared = uniform(list_.shared);
    return PairSteps::of({uniform(list_.count), shared}, {uniform(list_.count, kBatch), shared},
                         kVisitsPerStep);
  }

  // Calls load(visit, audience) for each slot that the steps fill, in order.
  template <class Load>
  __device__ __forceinline__ void for_each_load(const PairSteps& steps, Load load) {
    Visit current;
#pragma unroll 1
    for (int step = 0; step < steps.longest(); ++step) {
      if (step % kBatch == 0) {
        current = upcoming_;
        upcoming_ = look_up(step + kBatch);
      }
#pragma unroll
      for (int member = 0; member < 2; ++member) {
        if (!steps.loads(member, step)) continue;
        const int lane = member * kBatch + step % kBatch;
        Visit visit{of_lane(current.unit, lane)};
        if (Schedule::kPairsShortUnits) visit.partner = of_lane(current.partner, lane);
        load(visit, steps.audience(member, step));
      }
    }
  }

 private:
  static __device__ Unit of_lane(Unit unit, int lane) { return {uniform(unit.bits, lane)}; }

  __device__ Visit look_up(int first_step) const {
    const int i = (first_step + lane_index() % kBatch) * kVisitsPerStep + part_;
    return schedule_.visit(list_, list_.rotated(i, rotation_));
  }

  const Schedule& schedule_;
  const typename Schedule::List list_;
  const int part_;
  const uint32_t rotation_;
  Visit upcoming_;
};

__device__ __forceinline__ PairSteps uniform(const PairSteps& steps) {
  return {uniform(steps.shared), uniform(steps.first), uniform(steps.second)};
}

}  // namespace attn
