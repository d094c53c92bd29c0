// How a consumer takes the steps of an item. Each step starts its own scores and the previous
// step's product with the values together, and then makes its weights.
#pragma once

#include "forward/key_stream.cuh"
#include "forward/softmax.cuh"

namespace attn {

template <class T, int kHeadSize, class Storage>
class ForwardSteps {
  using Weights = Fragment<T, kStepKeys>;
  // At D=128 the other consumer's matmuls hide a softmax. At D=64 they are too short, but there are
  // registers for a second set of weights, which are made while the first still meet their values.
  static constexpr bool kOverlaps = kHeadSize == 64;

 public:
  using Softmax = OnlineSoftmax<T, kStepKeys>;

  __device__ ForwardSteps(Storage& storage, int consumer)
      : keys(storage.key_ring), storage_(storage), values_(storage.value_ring) {
    if (consumer == 1) pass_turn(consumer);
  }

  __device__ __forceinline__ void take(const StepOrder& order, Fragment<T, kHeadSize>& q,
                                       Softmax& softmax, Accumulator<kHeadSize>& out) {
    if (order.mine > 0) take_some(order, q, softmax, out);
    keys.advance(order.slots());
    values_.advance(order.slots());
  }

  // Takes the last turn, so that the block leaves no barrier half reached.
  __device__ void close(int consumer) {
    if (consumer == 0) await_turn(consumer);
  }

  RingReader<Storage::kKeySlots> keys;

 private:
  __device__ __forceinline__ void take_some(const StepOrder& order, Fragment<T, kHeadSize>& q,
                                            Softmax& softmax, Accumulator<kHeadSize>& out) {
    auto draw = [&](auto& ring, int step) {
      return ring.ticket(order.place(step), order.audience(step));
    };
    Accumulator<kStepKeys> scores;
    Weights weights;
    Ticket key = draw(keys, 0), value = draw(values_, 0);
    auto start_scores = [&] {
      start_matmul<T, kHeadSize>(scores, Into::kOverwrite, q,
                                 operand<Major::K>(storage_.keys[key.slot]));
    };
    auto start_values = [&](Weights& made) {
      start_matmul<T, kStepKeys>(out, Into::kAdd, made,
                                 operand<Major::MN>(storage_.values[value.slot]));
    };
    auto read_pads = [&] { return *reinterpret_cast<const uint32_t*>(storage_.pads[key.slot]); };
    auto finish_values = [&] {
      finish_matmuls<0>(out);
      values_.release(value);
    };

    auto take_step = [&](int step, Weights& made, Weights& next) {
      const bool in_turn = step < order.shared;
      keys.wait(key);
      values_.wait(value);
      if (in_turn) await_turn(order.member);
      start_scores();
      start_values(made);
      if (in_turn) pass_turn(order.member);
      const uint32_t pads = read_pads();
      // Even a wait that succeeds takes long, so the next step's are tried under the matmuls.
      const Ticket next_key = keys.peek(draw(keys, step + 1));
      const Ticket next_value = values_.peek(draw(values_, step));
      finish_matmuls<kOverlaps>(scores);
      keys.release(key);
      if (!kOverlaps) finish_values();
      hide_padding(scores, pads);
      if (!softmax.try_weigh(scores, next)) {
        if (kOverlaps) finish_matmuls<0>(out);
        softmax.shift_and_weigh(scores, next, out);
      }
      if (kOverlaps) finish_values();
      key = next_key, value = next_value;
    };
    auto finish = [&](Weights& made) {
      values_.wait(value);
      start_values(made);
      finish_values();
    };

    keys.wait(key);
    start_scores();
    const uint32_t pads = read_pads();
    finish_matmuls<0>(scores);
    keys.release(key);
    hide_padding(scores, pads);
    softmax.shift_and_weigh(scores, weights, out);
    key = draw(keys, 1);

    int step = 1;
    if constexpr (kOverlaps) {
      // Two steps a pass, because a copy from one set to the other would serialise the matmuls.
      Weights other;
#pragma unroll 1
      for (; step + 1 < order.mine; step += 2) {
        take_step(step, weights, other);
        take_step(step + 1, other, weights);
      }
      if (step < order.mine) {
        take_step(step, weights, other);
        return finish(other);
      }
    } else {
#pragma unroll 1
      for (; step < order.mine; ++step) take_step(step, weights, weights);
    }
    finish(weights);
  }

  Storage& storage_;
  RingReader<Storage::kValueSlots> values_;
};

}  // namespace attn
