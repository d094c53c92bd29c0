// The backward's main kernel. Each consumer warpgroup holds the gradients of 64 keys and values,
// and takes 64 queries a step. Scores are transposed here: a row is a key.
#pragma once

#include "backward/key_pass.cuh"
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
  using Storage = QueryStreamStorage<kHeadSize, Schedule>;
  using Sums = typename Storage::Sums;
  using Scores = Accumulator<kUnitTokens>;
  using Weights = Fragment<T, kUnitTokens>;

 public:
  __device__ BackwardConsumer(const BackwardParams<Schedule>& params, Storage& storage,
                              int consumer)
      : params_(params), storage_(storage), consumer_(consumer), queries_(storage.query_ring) {}

  __device__ __forceinline__ void run() {
    for (uint32_t position = 0;; ++position) {
      const KeyItem& item = storage_.items[storage_.item_ring.wait_for(position)];
      if (warp_agrees(item.batch < 0)) return;
      const StepOrder order(uniform(item.steps), consumer_);
      if (warp_agrees(item.group_member == 0)) {
        grad_k_.clear();
        grad_v_.clear();
        storage_.key_ring.wait_for(item.key_position);
        if (Schedule::kPacked) fence_for_wgmma();
      }
      limits_ = uniform(storage_.keys[consumer_].pad() << 1 | item.huge_lse);
      if (order.shared > 0) take_shared_steps(order.shared);
      take_own_steps(order);
      queries_.advance(order.slots());
      if (warp_agrees(item.group_member == params_.stream.group - 1)) {
        const auto unit = storage_.keys[consumer_];
        storage_.key_ring.release(item.key_position);
        store(item.batch, item.part, unit);
      }
      storage_.item_ring.release(position);
    }
  }

 private:
  // Both consumers meet the same queries, so they pool their score gradients and each computes half
  // the columns of grad_q, which halves the additions to global memory. That happens one step late,
  // so that neither waits for the other.
  __device__ __forceinline__ void take_shared_steps(int steps) {
    constexpr int kColumns = kHeadSize / kConsumers;
    Accumulator<kColumns> grad_q;
    // A step's rows can be read at its end or in the next step. The faster was measured.
    constexpr bool kReadsRowsLate = Schedule::kPacked && kHeadSize == 128;
    typename Sums::Rows late_rows{};
    auto add_grad_q = [&] {
      add_to(Sums(params_.grad_q_sums, late_rows, consumer_ * kColumns), grad_q);
    };
    auto start_grad_q = [&](int step) {
      start_matmul<T, Storage::kKeys>(grad_q, Into::kOverwrite,
                                      operand<Major::MN>(storage_.grad_scores[step & 1]),
                                      operand<Major::MN>(storage_.k, 0, consumer_ * kColumns));
    };

    storage_.exchange.arrive_warp();
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      const auto ticket = queries_.wait(step, kBoth);
      const int slot = ticket.slot;
      Weights weights, grad_scores;
      differentiate(step, slot, weights, grad_scores);
      start_grad_v(slot, weights);
      wait_for_exchange();
      if (kReadsRowsLate) late_rows = rows_of(step - 1);
      grad_scores.store(storage_.grad_scores[step & 1], first_row());
      // At step 0 the result is dropped; a branch around a wgmma would serialise them all.
      start_grad_q(step - 1);
      start_grad_k(slot, grad_scores);
      fence_for_wgmma();
      finish_matmuls<1>(grad_q);
      storage_.exchange.arrive_warp();
      if (step > 0) add_grad_q();
      if (!kReadsRowsLate) late_rows = rows_of(step);
      finish_matmuls<0>(grad_k_, grad_v_);
      queries_.release(ticket);
    }
    wait_for_exchange();
    if (kReadsRowsLate) late_rows = rows_of(steps - 1);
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
      const auto rows = rows_of(order.place(step));
      const int slot = ticket.slot;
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
      add_to(Sums(params_.grad_q_sums, rows, 0), grad_q);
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
    // Padding gets no weight. With huge scores, the LSE's rounding could make weights overflow.
    if (limits_) {
      const int pad = (limits_ >> 1) + (step >> 30);
#pragma unroll
      for (int i = 0; i < Scores::kSize; ++i) {
        scores.at[i] = at_most(scores.at[i], Scores::row(Scores::half_of(i)) >= pad);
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

  // Of the slot `ahead` places into the item.
  __device__ auto rows_of(int ahead) const { return storage_.rows_at(queries_.position() + ahead); }

  // Each arrival says: my score gradients are stored, and I have read those of the step before.
  __device__ __forceinline__ void wait_for_exchange() { storage_.exchange.wait(exchanges_++ & 1); }

  __device__ __forceinline__ void store(int batch, int part, typename Schedule::Kept unit) const {
    const auto& layout = params_.stream.schedule.kept_layout();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int token = layout.token(unit, grad_k_.row(half));
      const bool exists = token < layout.tokens;
      store_row(row_of<T>(params_.grad_k, batch, part, token), exists, grad_k_, half,
                params_.scale);
      store_row(row_of<T>(params_.grad_v, batch, part, token), exists, grad_v_, half, 1.f);
    }
  }

  __device__ int first_row() const { return consumer_ * kUnitTokens; }

  const BackwardParams<Schedule>& params_;
  Storage& storage_;
  const int consumer_;
  RingReader<Storage::kSlots> queries_;
  uint32_t exchanges_ = 0, own_steps_ = 0;
  int limits_;  // Twice the rows of padding, plus 1 if weights could exceed 1.
  Accumulator<kHeadSize> grad_k_, grad_v_;
};

template <class T, int kHeadSize, class Schedule>
__global__ void __launch_bounds__(kBlockThreads, 1)
    backward_kernel(const __grid_constant__ BackwardParams<Schedule> params) {
  specialize_warps<QueryStreamStorage<kHeadSize, Schedule>>(
      [&](auto& storage, int warp) {
        if (warp == 0) {
          QueryStream<kHeadSize, Schedule>(params.stream, storage).run();
        } else if (warp < kBackwardProducers) {
          load_keys(params.stream, storage, warp - 1);
        }
      },
      [&](auto& storage, int consumer) {
        BackwardConsumer<T, kHeadSize, Schedule>(params, storage, consumer).run();
      });
}

template <class T, int kHeadSize, class Schedule>
void run_backward(const AttnCall& call, const Schedule& schedule, const Workspace& workspace) {
  static_assert(sizeof(QueryStreamStorage<kHeadSize, Schedule>) <= kMaxSharedBytes);
  using Sums = typename QueryStreamStorage<kHeadSize, Schedule>::Sums;
  using Layout = std::decay_t<decltype(schedule.visited_layout())>;
  const QueryPassParams<Layout> pass{call, workspace, schedule.visited_layout()};
  const int units = call.batch * call.heads * pass.layout.units();
  launch(prepare_kernel<T, kHeadSize, Layout>, units, kWarpgroupThreads, 0, call, pass);
  const BackwardParams<Schedule> params{
      {call, schedule, workspace}, workspace.grad_k, workspace.grad_v,
      workspace.grad_q_sums,       call.scale,       call.scale * kLog2E};
  launch(backward_kernel<T, kHeadSize, Schedule>,
         smaller(params.stream.queue.items, call.multiprocessors), kBlockThreads,
         sizeof(QueryStreamStorage<kHeadSize, Schedule>), call, params);
  launch(finish_kernel<T, kHeadSize, Sums, Layout>, units, kWarpgroupThreads, 0, call, pass);
  add_parts<T, kHeadSize>(call, workspace);
}

}  // namespace attn
