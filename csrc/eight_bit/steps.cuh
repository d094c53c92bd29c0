// How a consumer takes the steps of an item. Each step starts its own scores and the previous
// step's product with the values together, and finds its top scores while that product runs.
#pragma once

#include "eight_bit/queries.cuh"
#include "eight_bit/softmax.cuh"

namespace attn::eight_bit {

template <class Storage>
class Steps {
 public:
  __device__ explicit Steps(Storage& storage)
      : keys(storage.key_ring), storage_(storage), values_(storage.value_ring) {}

  __device__ __forceinline__ void take(const StepOrder& order, Queries& q, OnlineSoftmax& softmax,
                                       Totals& totals) {
    if (order.mine > 0) take_some(order, q, softmax, totals);
    keys.advance(order.slots());
    values_.advance(order.slots());
  }

  RingReader<Storage::kSlots> keys;

 private:
  __device__ __forceinline__ void take_some(const StepOrder& order, Queries& q,
                                            OnlineSoftmax& softmax, Totals& totals) {
    auto draw = [&](auto& ring, int step) {
      return ring.ticket(order.place(step), order.audience(step));
    };
    Scores scores;
    Bytes<kStepKeys> weights;
    Ticket key = draw(keys, 0), value = draw(values_, 0);
    auto start_keys = [&] { start_scores(scores.sums, q.bytes, storage_.keys[key.slot].halves); };
    auto read_key_slot = [&] {
      scores.set_factors(q.scales, storage_.key_scales[key.slot], key_group_);
      return *reinterpret_cast<const uint32_t*>(storage_.pads[key.slot]);
    };
    auto start_product = [&](int step) {
      start_values(totals.recent, totals.into(step), weights, storage_.values[value.slot]);
    };
    auto finish_product = [&] {
      finish_matmuls<0>(totals.recent);
      values_.release(value);
    };

    keys.wait(key);
    start_keys();
    const uint32_t first_pads = read_key_slot();
    finish_matmuls<0>(scores.sums);
    keys.release(key);
    scores.find_tops();
    scores.hide(first_pads);
    softmax.shift(scores, totals);
    scores.are_floats ? softmax.weigh<true>(scores, weights)
                      : softmax.weigh<false>(scores, weights);
    key = draw(keys, 1);

    bool filled = false;
#pragma unroll 1
    for (int step = 1; step < order.mine; ++step) {
      if (__builtin_expect(!filled, 0)) keys.await(key), values_.await(value);
      start_keys();
      start_product(step - 1);
      keys.took(key), values_.took(value);
      const uint32_t pads = read_key_slot();
      // Even a wait that succeeds takes long, so the next step's are tried under the matmuls.
      const Ticket next_key = draw(keys, step + 1), next_value = draw(values_, step);
      filled = warp_agrees(keys.is_filled(next_key) & values_.is_filled(next_value));
      finish_matmuls<1>(scores.sums);
      keys.release(key);
      scores.find_tops();
      // A branch costs as much as twenty instructions, so all that is rare lies behind one.
      const bool moves = totals.moves_after(step - 1);
      const bool rare = __any_sync(~0u, softmax.must_shift(scores) | (pads != 0) | moves);
      finish_product();
      key = next_key, value = next_value;
      if (__builtin_expect(rare, 0)) {
        if (moves) totals.move(step - 1);
        scores.hide(pads);
        softmax.shift(scores, totals);
        if (scores.are_floats) {
          softmax.weigh<true>(scores, weights);
          continue;
        }
      }
      softmax.weigh<false>(scores, weights);
    }
    values_.wait(value);
    start_product(order.mine - 1);
    finish_product();
    totals.collect(order.mine - 1);
  }

  Storage& storage_;
  // Through a shuffle, or ptxas would read a slow special register at each step.
  const int key_group_ = __shfl_xor_sync(~0u, lane_index() % kKeyGroups, kKeyGroups);
  RingReader<Storage::kSlots> values_;
};

}  // namespace attn::eight_bit
