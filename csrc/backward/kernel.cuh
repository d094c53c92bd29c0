// The backward's main kernel. Each consumer warpgroup holds the gradients of 64 keys and values,
// and takes 64 queries a step. Scores are transposed here: a row is a key.
#pragma once

#include "backward/query_passes.cuh"
#include "backward/query_stream.cuh"
#include "hopper/launch.cuh"

namespace attn {

template <class Schedule>
struct BackwardParams {
  QueryStreamParams<Schedule> stream;
  AttnTensor grad_k, grad_v;
  float* grad_q_sums;
  float scale, scale_log2;
};

template <class T, int kHeadSize, class Schedule>
class BackwardConsumer {
  using Storage = QueryStreamStorage<kHeadSize>;
  using Scores = Accumulator<kUnitTokens>;
  using Weights = Fragment<T, kUnitTokens>;

 public:
  __device__ BackwardConsumer(const BackwardParams<Schedule>& params, Storage& storage,
                              int consumer)
      : params_(params), storage_(storage), consumer_(consumer), queries_(storage.query_ring) {}

  __device__ __forceinline__ void run() {
    RingReader items(storage_.item_ring);
    RingReader keys(storage_.key_ring);
    const Ticket kept = keys.ticket(0, kBoth);
    while (true) {
      const auto announced = items.wait(0, kBoth);
      const KeyItem& item = storage_.items[announced.slot];
      if (warp_agrees(item.batch < 0)) return;
      unit_ = {uniform(item.keys[consumer_].bits)};
      const StepOrder order(uniform(item.steps), consumer_);
      if (warp_agrees(item.group_member == 0)) {
        grad_k_.clear();
        grad_v_.clear();
        keys.wait(kept);
      }
      if (order.shared > 0) take_shared_steps(order.shared);
      take_own_steps(order);
      queries_.advance(order.slots());
      if (warp_agrees(item.group_member == params_.stream.group - 1)) {
        keys.release(kept);
        store(item.batch, item.kv_head);
      }
      items.release(announced);
      items.advance(1);
    }
  }

 private:
  // Both consumers meet the same queries, so they pool their score gradients and each computes half
  // the columns of grad_q, which halves the additions to global memory. That happens one step late,
  // so that neither waits for the other.
  __device__ __forceinline__ void take_shared_steps(int steps) {
    constexpr int kColumns = kHeadSize / kConsumers;
    Accumulator<kColumns> grad_q;
    int late_unit = 0;
    auto start_grad_q = [&](int step) {
      start_matmul<T, Storage::kKeys>(grad_q, Into::kOverwrite,
                                      operand<Major::MN>(storage_.grad_scores[step & 1]),
                                      operand<Major::MN>(storage_.k, 0, consumer_ * kColumns));
    };
    auto add_grad_q = [&] {
      add_to_sums<kHeadSize>(params_.grad_q_sums, late_unit, consumer_ * kColumns, grad_q);
    };

    storage_.exchange.arrive_warp();
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      const auto ticket = queries_.wait(step, kBoth);
      const int slot = ticket.slot, unit = storage_.units[slot];
      Weights weights, grad_scores;
      differentiate(step, slot, weights, grad_scores);
      start_grad_v(slot, weights);
      wait_for_exchange();
      grad_scores.store(storage_.grad_scores[step & 1], first_row());
      // At step 0 the result is dropped; a branch around a wgmma would serialise them all.
      start_grad_q(step - 1);
      start_grad_k(slot, grad_scores);
      fence_for_wgmma();
      finish_matmuls<1>(grad_q);
      storage_.exchange.arrive_warp();
      if (step > 0) add_grad_q();
      late_unit = unit;
      finish_matmuls<0>(grad_k_, grad_v_);
      queries_.release(ticket);
    }
    wait_for_exchange();
    start_grad_q(steps - 1);
    finish_matmuls<0>(grad_q);
    storage_.exchange.arrive_warp();
    add_grad_q();
    wait_for_exchange();
  }

  __device__ __forceinline__ void take_own_steps(const StepOrder& order) {
#pragma unroll 1
    for (int step = order.shared; step < order.mine; ++step) {
      const auto ticket = queries_.wait(order.place(step), consumer_);
      const int slot = ticket.slot, unit = storage_.units[slot];
      Weights weights, grad_scores;
      differentiate(step, slot, weights, grad_scores);
      start_grad_v(slot, weights);
      start_grad_k(slot, grad_scores);
      auto& staged = storage_.grad_scores[own_steps_++ & 1];
      grad_scores.store(staged, first_row());
      fence_for_wgmma();
      sync_warpgroup(consumer_);
      finish_matmuls<0>(grad_k_, grad_v_);
      queries_.release(ticket);

      Accumulator<kHeadSize> grad_q;
      start_matmul<T, kUnitTokens>(grad_q, Into::kOverwrite,
                                   operand<Major::MN>(staged, first_row()),
                                   operand<Major::MN>(storage_.k, first_row()));
      finish_matmuls<0>(grad_q);
      add_to_sums<kHeadSize>(params_.grad_q_sums, unit, 0, grad_q);
    }
  }

  // Recomputes the softmax weights, and finds the gradient of the scaled scores.
  __device__ __forceinline__ void differentiate(int step, int slot, Weights& weights,
                                                Weights& grad_scores) {
    Scores scores, grad_weights;
    // The shift gives 0. It stops ptxas from hoisting 16 descriptors, for which there are no
    // registers.
    const int row = first_row() + (step >> 30);
    start_matmul<T, kHeadSize>(scores, Into::kOverwrite, operand<Major::K>(storage_.k, row),
                               operand<Major::K>(storage_.q[slot]));
    start_matmul<T, kHeadSize>(grad_weights, Into::kOverwrite, operand<Major::K>(storage_.v, row),
                               operand<Major::K>(storage_.grad_out[slot]));
    const RowStats& stats = storage_.stats[slot];
    auto of_query = [](const float* values, int i) {
      const float2 pair = *reinterpret_cast<const float2*>(values + Scores::column(i & ~1));
      return i % 2 ? pair.y : pair.x;
    };

    finish_matmuls<1>(scores);
#pragma unroll
    for (int i = 0; i < Scores::kSize; ++i) {
      scores.at[i] =
          fast_exp2(fmaf(scores.at[i], params_.scale_log2, -of_query(stats.lse_log2, i)));
    }
    scores.pin();
    if (unit_.pad()) {
#pragma unroll
      for (int i = 0; i < Scores::kSize; ++i) {
        if (Scores::row(Scores::half_of(i)) < unit_.pad()) scores.at[i] = 0.f;
      }
      // Also gives ptxas a branch, without which it moves the wait above the exponentials.
      finish_matmuls<0>(grad_weights);
    }
    finish_matmuls<0>(grad_weights);
#pragma unroll
    for (int i = 0; i < Scores::kSize; ++i) {
      grad_weights.at[i] = scores.at[i] * (grad_weights.at[i] - of_query(stats.delta, i));
    }
    weights.round_from(scores);
    grad_scores.round_from(grad_weights);
  }

  __device__ __forceinline__ void start_grad_v(int slot, Weights& weights) {
    start_matmul<T, kUnitTokens>(grad_v_, Into::kAdd, weights,
                                 operand<Major::MN>(storage_.grad_out[slot]));
  }

  __device__ __forceinline__ void start_grad_k(int slot, Weights& grad_scores) {
    start_matmul<T, kUnitTokens>(grad_k_, Into::kAdd, grad_scores,
                                 operand<Major::MN>(storage_.q[slot]));
  }

  // Each arrival says: my score gradients are stored, and I have read those of the step before.
  __device__ __forceinline__ void wait_for_exchange() { storage_.exchange.wait(exchanges_++ & 1); }

  __device__ __forceinline__ void store(int batch, int kv_head) const {
    const TokenLayout& layout = params_.stream.schedule.kept_layout();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int token = layout.token(unit_, grad_k_.row(half));
      const bool exists = token < layout.tokens;
      store_row(row_of<T>(params_.grad_k, batch, kv_head, token), exists, grad_k_, half,
                params_.scale);
      store_row(row_of<T>(params_.grad_v, batch, kv_head, token), exists, grad_v_, half, 1.f);
    }
  }

  __device__ int first_row() const { return consumer_ * kUnitTokens; }

  const BackwardParams<Schedule>& params_;
  Storage& storage_;
  const int consumer_;
  RingReader<Storage::kSlots> queries_;
  uint32_t exchanges_ = 0, own_steps_ = 0;
  Unit unit_;
  Accumulator<kHeadSize> grad_k_, grad_v_;
};

template <class T, int kHeadSize, class Schedule>
__global__ void __launch_bounds__(kBlockThreads, 1)
    backward_kernel(const __grid_constant__ BackwardParams<Schedule> params) {
  specialize_warps<QueryStreamStorage<kHeadSize>>(
      [&](auto& storage, int warp) {
        if (warp == 0) QueryStream<kHeadSize, Schedule>(params.stream, storage).run();
      },
      [&](auto& storage, int consumer) {
        BackwardConsumer<T, kHeadSize, Schedule>(params, storage, consumer).run();
      });
}

template <class T, int kHeadSize, class Schedule>
void run_backward(const AttnCall& call, const Schedule& schedule, const Workspace& workspace) {
  static_assert(sizeof(QueryStreamStorage<kHeadSize>) <= kMaxSharedBytes);
  const QueryPassParams pass{call, workspace, schedule.visited_layout()};
  const int units = call.batch * call.heads * pass.layout.units();
  launch(prepare_kernel<T, kHeadSize>, units, kWarpgroupThreads, 0, call, pass);
  const BackwardParams<Schedule> params{
      {call, schedule, workspace}, call.grad_k, call.grad_v,
      workspace.grad_q_sums,       call.scale,  call.scale * kLog2E};
  launch(backward_kernel<T, kHeadSize, Schedule>,
         smaller(params.stream.queue.items, call.multiprocessors), kBlockThreads,
         sizeof(QueryStreamStorage<kHeadSize>), call, params);
  launch(finish_kernel<T, kHeadSize>, units, kWarpgroupThreads, 0, call, pass);
}

}  // namespace attn
