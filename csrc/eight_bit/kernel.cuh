// The 8-bit forward kernel. Each consumer warpgroup holds 64 queries and takes 128 keys a step.
#pragma once

#include "eight_bit/steps.cuh"
#include "hopper/launch.cuh"
#include "hopper/store.cuh"

namespace attn::eight_bit {

template <class Schedule>
struct ForwardParams {
  StreamParams<Schedule> stream;
  AttnTensor out;
  float* lse;
  float scale;
};

// Turns sums of weights times quantised values into averages of the values.
__device__ __forceinline__ void restore_values(Accumulator<kHeadSize>& sums,
                                               const float (&reciprocals)[2],
                                               const Channels& channels) {
#pragma unroll
  for (int i = 0; i < sums.kSize; i += 2) {
    auto read = [&](const float* all) {
      return __ldg(reinterpret_cast<const float2*>(all + sums.column(i)));
    };
    const float2 scale = read(channels.value_scale), mean = read(channels.value_mean);
    const float reciprocal = reciprocals[sums.half_of(i)];
    sums.at[i] = fmaf(sums.at[i] * reciprocal, scale.x, mean.x);
    sums.at[i + 1] = fmaf(sums.at[i + 1] * reciprocal, scale.y, mean.y);
  }
}

template <class T, class Schedule>
__device__ __forceinline__ void consume(const ForwardParams<Schedule>& params,
                                        Storage<Schedule>& storage, int consumer) {
  Steps<Storage<Schedule>> steps(storage);
  auto& keys = steps.keys;

  while (true) {
    const Ticket queries = keys.wait(consumer, consumer);
    const auto& item = storage.items[queries.slot];
    const int batch = uniform(item.batch);
    if (warp_agrees(batch < 0)) return;
    const int head = uniform(item.head);
    const auto& channels = params.stream.quantized.channels[uniform(item.plane)];
    const auto& layout = params.stream.schedule.kept_layout();
    const auto unit = item.queries;
    const StepOrder order(uniform(item.steps), consumer);
    Queries q;
    q.template load<T>(storage.keys[queries.slot].queries, channels.key_mean, params.scale);
    keys.release(queries);
    keys.advance(kConsumers);

    Totals totals(storage.totals[consumer]);
    Accumulator<kHeadSize>& out = totals.recent;
    const int tokens[2] = {layout.token(unit, out.row(0)), layout.token(unit, out.row(1))};
    OnlineSoftmax softmax;
    steps.take(order, q, softmax, totals);

    float lses[2] = {-INFINITY, -INFINITY};
    if (order.mine > 0) {
      const OnlineSoftmax::Total first = softmax.total(0), second = softmax.total(1);
      restore_values(out, {first.reciprocal, second.reciprocal}, channels);
      lses[0] = first.lse + q.mean_scores[0], lses[1] = second.lse + q.mean_scores[1];
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int token = tokens[half];
      const bool exists = token < layout.tokens;
      // Rounding can lift an average of values above the greatest of them.
      store_row<T, kHeadSize, pack_finite<T>>(row_of<T>(params.out, batch, head, token), exists,
                                              out, half, 1.f);
      if (exists && lane_index() % 4 == 0) {
        params.lse[int64_t(batch * params.stream.queue.heads + head) * layout.tokens + token] =
            lses[half];
      }
    }
  }
}

template <class T, class Schedule>
__global__ void __launch_bounds__(kBlockThreads, 1)
    forward_8bit_kernel(const __grid_constant__ ForwardParams<Schedule> params) {
  if (*params.stream.quantized.unwanted) return;
  specialize_warps<Storage<Schedule>>(
      [&](auto& storage, int warp) { stream_keys(params.stream, storage, warp); },
      [&](auto& storage, int consumer) { consume<T>(params, storage, consumer); });
}

template <class T, class Schedule>
void attend(const AttnCall& call, const Schedule& schedule, const Scratch& scratch) {
  static_assert(sizeof(Storage<Schedule>) <= kMaxSharedBytes);
  const ForwardParams<Schedule> params{{call, schedule, scratch}, call.out, call.lse, call.scale};
  launch(forward_8bit_kernel<T, Schedule>, smaller(params.stream.queue.items, call.multiprocessors),
         kBlockThreads, sizeof(Storage<Schedule>), call, params);
}

}  // namespace attn::eight_bit
