// The forward kernel. Each consumer warpgroup holds 64 queries and takes 128 keys a step.
#pragma once

#include <cfloat>
#include <cmath>

#include "forward/steps.cuh"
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
  const uint32_t* wanted;  // If given, the kernel runs only if this is not 0.
};

template <class T, int kHeadSize, class Schedule>
__device__ __forceinline__ void consume_forward(const ForwardParams<Schedule>& params,
                                                KeyStreamStorage<kHeadSize, Schedule>& storage,
                                                int consumer) {
  using Steps = ForwardSteps<T, kHeadSize, KeyStreamStorage<kHeadSize, Schedule>>;
  Steps steps(storage, consumer);
  auto& keys = steps.keys;

  while (true) {
    const auto queries = keys.wait(0, kBoth);
    const auto& item = storage.items[queries.slot];
    const int batch = uniform(item.batch);
    if (warp_agrees(batch < 0)) return steps.close(consumer);
    const int head = uniform(item.head);
    const auto& layout = params.stream.schedule.kept_layout();
    const auto unit = item.queries[consumer];
    const StepOrder order(uniform(item.steps), consumer);
    Fragment<T, kHeadSize> q;
    q.load(storage.keys[queries.slot], consumer * kUnitTokens);
    q.multiply(params.scale_sign);
    keys.release(queries);
    keys.advance(1);

    Accumulator<kHeadSize> out;
    out.clear();
    const int tokens[2] = {layout.token(unit, out.row(0)), layout.token(unit, out.row(1))};
    typename Steps::Softmax softmax(params.scale_log2);
    steps.take(order, q, softmax, out);

#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int token = tokens[half];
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
  if (params.wanted && !*params.wanted) return;
  specialize_warps<KeyStreamStorage<kHeadSize, Schedule>>(
      [&](auto& storage, int warp) { stream_keys(params.stream, storage, warp); },
      [&](auto& storage, int consumer) { consume_forward<T>(params, storage, consumer); });
}

template <class T, int kHeadSize, class Schedule>
void run_forward(const AttnCall& call, const Schedule& schedule, const Workspace& workspace,
                 const uint32_t* wanted = nullptr) {
  const bool zero = std::abs(call.scale) < FLT_MIN;
  const ForwardParams<Schedule> params{{call, schedule, workspace},
                                       call.out,
                                       call.lse,
                                       zero ? 1.f : std::abs(call.scale) * kLog2E,
                                       zero ? 0.f : std::copysign(1.f, call.scale),
                                       wanted};
  launch(forward_kernel<T, kHeadSize, Schedule>,
         smaller(params.stream.queue.items, call.multiprocessors), kBlockThreads,
         sizeof(KeyStreamStorage<kHeadSize, Schedule>), call, params);
}

}  // namespace attn
