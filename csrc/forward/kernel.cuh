// The forward kernel. Each consumer warpgroup holds 64 queries and takes 128 keys a step.
#pragma once

#include <cfloat>
#include <cmath>

#include "forward/key_stream.cuh"
#include "forward/softmax.cuh"
#include "hopper/launch.cuh"
#include "hopper/store.cuh"

namespace attn {

template <class Schedule>
struct ForwardParams {
  KeyStreamParams<Schedule> stream;
  AttnTensor out;
  float* lse;
  // The softmax needs a positive scale, so its sign (1, -1 or 0) goes into the queries.
  float scale_log2, scale_sign;
};

template <class T, int kHeadSize, class Schedule>
__device__ __forceinline__ void consume_forward(const ForwardParams<Schedule>& params,
                                                KeyStreamStorage<kHeadSize>& storage,
                                                int consumer) {
  RingReader keys(storage.key_ring);
  RingReader values(storage.value_ring);
  const Turns turns(consumer);

  while (true) {
    const int item_slot = keys.wait(0, kBoth);
    const QueryItem& item = storage.items[item_slot];
    const int batch = uniform(item.batch);
    if (warp_agrees(batch < 0)) return;
    const int head = uniform(item.head);
    const Unit unit{uniform(item.queries[consumer].bits)};
    const StepOrder order(uniform(item.steps), consumer);
    Fragment<T, kHeadSize> q;
    q.load(storage.keys[item_slot], consumer * kUnitTokens);
    q.multiply(params.scale_sign);
    keys.release(item_slot, kBoth);
    keys.advance(1);

    Accumulator<kHeadSize> out;
    out.clear();
    OnlineSoftmax softmax(params.scale_log2);
    if (order.mine > 0) {
      Accumulator<kStepKeys> scores;
      Fragment<T, kStepKeys> weights;
      auto start_scores = [&](int slot) {
        start_matmul<T, kHeadSize>(scores, Into::kOverwrite, q,
                                   operand<Major::K>(storage.keys[slot]));
      };
      auto start_values = [&](int slot) {
        start_matmul<T, kStepKeys>(out, Into::kAdd, weights,
                                   operand<Major::MN>(storage.values[slot]));
      };
      auto wait_for = [&](auto& ring, int step) {
        return ring.wait(order.place(step), order.audience(step));
      };
      auto weigh = [&](int step, int slot, int2 pads) {
        keys.release(slot, order.audience(step));
        hide_padding(scores, pads);
        softmax.exponentiate(scores);
      };

      const int first_slot = wait_for(keys, 0);
      start_scores(first_slot);
      const int2 first_pads = storage.pads[first_slot];
      finish_matmuls<0>(scores);
      weigh(0, first_slot, first_pads);
      weights.round_from(scores);

      // The softmax of a step runs while the previous step's weights meet their values.
#pragma unroll 1
      for (int step = 1; step < order.mine; ++step) {
        const int key_slot = wait_for(keys, step);
#ifndef NO_TURNS
        if (step < order.other) turns.take();
#endif
        start_scores(key_slot);
        const int value_slot = wait_for(values, step - 1);
        start_values(value_slot);
#ifndef NO_TURNS
        if (step < order.other) turns.pass();
#endif
        const int2 pads = storage.pads[key_slot];
        finish_matmuls<1>(scores);
        weigh(step, key_slot, pads);
        scores.pin();
        // Without a branch ahead of it, ptxas moves the wait above the softmax.
        if (softmax.shift_moved()) {
          finish_matmuls<0>(out);
          softmax.correct(out);
        }
        finish_matmuls<0>(out);
        values.release(value_slot, order.audience(step - 1));
        weights.round_from(scores);
      }

      const int last_slot = wait_for(values, order.mine - 1);
      start_values(last_slot);
      finish_matmuls<0>(out);
      values.release(last_slot, order.audience(order.mine - 1));
    }
    keys.advance(order.slots());
    values.advance(order.slots());

    const TokenLayout& layout = params.stream.schedule.kept_layout();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int token = layout.token(unit, out.row(half));
      const bool exists = token < layout.tokens;
      const auto [reciprocal, lse] = softmax.total(half);
      store_row(row_of<T>(params.out, batch, head, token), exists, out, half, reciprocal);
      if (exists && lane_index() % 4 == 0) {
        params.lse[int64_t(batch * params.stream.queue.heads + head) * layout.tokens + token] = lse;
      }
    }
  }
}

template <class T, int kHeadSize, class Schedule>
__global__ void __launch_bounds__(kBlockThreads, 1)
    forward_kernel(const __grid_constant__ ForwardParams<Schedule> params) {
  specialize_warps<KeyStreamStorage<kHeadSize>>(
      [&](auto& storage) { KeyStream<kHeadSize, Schedule>(params.stream, storage).run(); },
      [&](auto& storage, int consumer) { consume_forward<T>(params, storage, consumer); });
}

template <class T, int kHeadSize, class Schedule>
void run_forward(const AttnCall& call, const Schedule& schedule, int* counter) {
  const bool zero = std::abs(call.scale) < FLT_MIN;
  const ForwardParams<Schedule> params{{call, schedule, counter},
                                       call.out,
                                       call.lse,
                                       zero ? 1.f : std::abs(call.scale) * kLog2E,
                                       zero ? 0.f : std::copysign(1.f, call.scale)};
  launch(forward_kernel<T, kHeadSize, Schedule>,
         smaller(params.stream.queue.items, call.multiprocessors), kBlockThreads,
         sizeof(KeyStreamStorage<kHeadSize>), call, params);
}

}  // namespace attn
