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

  while (true) {
    const auto queries = keys.wait(0, kBoth);
    const QueryItem& item = storage.items[queries.slot];
    const int batch = uniform(item.batch);
    if (warp_agrees(batch < 0)) return;
    const int head = uniform(item.head);
    const Unit unit{uniform(item.queries[consumer].bits)};
    const StepOrder order(uniform(item.steps), consumer);
    Fragment<T, kHeadSize> q;
    q.load(storage.keys[queries.slot], consumer * kUnitTokens);
    q.multiply(params.scale_sign);
    keys.release(queries);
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
      auto draw = [&](auto& ring, int step) {
        return ring.ticket(order.place(step), order.audience(step));
      };
      auto pads_of = [&](int slot) {
        return *reinterpret_cast<const uint32_t*>(storage.pads[slot]);
      };

      auto key = draw(keys, 0);
      keys.wait(key);
      start_scores(key.slot);
      const uint32_t first_pads = pads_of(key.slot);
      finish_matmuls<0>(scores);
      keys.release(key);
      hide_padding(scores, first_pads);
      if (softmax.outgrown_by(scores)) softmax.move_shift(out);
      softmax.exponentiate(scores);

      // The softmax of a step runs while the previous step's weights meet their values. The wait
      // for that matmul opens the next pass: in the same pass, ptxas would move it above the
      // softmax.
      auto value = key;
      auto round_weights = [&](int step) {
        finish_matmuls<0>(out);
        if (step > 1) values.release(value);
        weights.round_from(scores);
      };
      key = draw(keys, 1);
#pragma unroll 1
      for (int step = 1; step < order.mine; ++step) {
        round_weights(step);
        keys.wait(key);
        start_scores(key.slot);
        values.wait(value = draw(values, step - 1));
        start_values(value.slot);
        const uint32_t pads = pads_of(key.slot);
        const auto next_key = draw(keys, step + 1);
        finish_matmuls<1>(scores);
        keys.release(key);
        key = next_key;
        hide_padding(scores, pads);
        if (softmax.outgrown_by(scores)) {
          finish_matmuls<0>(out);
          softmax.move_shift(out);
        }
        softmax.exponentiate(scores);
      }

      round_weights(order.mine);
      values.wait(value = draw(values, order.mine - 1));
      start_values(value.slot);
      finish_matmuls<0>(out);
      values.release(value);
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
      [&](auto& storage, int warp) { stream_keys(params.stream, storage, warp); },
      [&](auto& storage, int consumer) { consume_forward<T>(params, storage, consumer); });
}

template <class T, int kHeadSize, class Schedule>
void run_forward(const AttnCall& call, const Schedule& schedule, uint32_t* taken) {
  const bool zero = std::abs(call.scale) < FLT_MIN;
  const ForwardParams<Schedule> params{{call, schedule, taken},
                                       call.out,
                                       call.lse,
                                       zero ? 1.f : std::abs(call.scale) * kLog2E,
                                       zero ? 0.f : std::copysign(1.f, call.scale)};
  launch(forward_kernel<T, kHeadSize, Schedule>,
         smaller(params.stream.queue.items, call.multiprocessors), kBlockThreads,
         sizeof(KeyStreamStorage<kHeadSize>), call, params);
}

}  // namespace attn
