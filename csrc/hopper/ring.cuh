// A ring of shared-memory slots, each filled for one consumer or for both.
#pragma once

#include "hopper/barrier.cuh"
#include "schedule/pair_steps.h"

namespace attn {

// A consumer passes over the other's slots, and so would lose count of a common barrier's phases.
// Each audience therefore has its own `full` barriers.
template <int kSlots>
struct Ring {
  Barrier full[(kBoth + 1) * kSlots];
  Barrier empty[kSlots];

  __device__ void init(int writers) {
    for (Barrier& barrier : full) barrier.init(writers);
    for (Barrier& barrier : empty) barrier.init(kConsumerThreads);
  }

  // Where every slot is for both consumers, its position is all that a reader needs to keep.
  __device__ int wait_for(uint32_t position) {
    full[kBoth * kSlots + position % kSlots].wait(position / kSlots & 1);
    return position % kSlots;
  }
  __device__ void release(uint32_t position) { empty[position % kSlots].arrive_warp(); }
};

template <int kSlots>
class RingWriter {
 public:
  __device__ explicit RingWriter(Ring<kSlots>& ring) : ring_(ring) {}

  // Waits until the next slot is free.
  __device__ int acquire() {
    const int slot = position_ % kSlots;
    ring_.empty[slot].wait((position_++ / kSlots & 1) ^ 1);
    return slot;
  }
  // How many slots were acquired so far.
  __device__ uint32_t position() const { return position_; }
  __device__ Barrier& full(int slot, int audience) { return ring_.full[audience * kSlots + slot]; }

 private:
  Ring<kSlots>& ring_;
  uint32_t position_ = 0;
};

// A slot that a consumer will read.
struct Ticket {
  int slot, barrier, arrivals;
  bool filled = false;  // Known to be, which spares the wait.
};

template <int kSlots>
class RingReader {
 public:
  static_assert((kBoth + 1) * kSlots <= 32, "one parity bit per barrier");

  __device__ explicit RingReader(Ring<kSlots>& ring) : ring_(ring) {}

  // For the slot `ahead` places from the current one.
  __device__ Ticket ticket(int ahead, int audience) const {
    const int slot = (position_ + ahead) % kSlots;
    return {slot, audience * kSlots + slot, audience == kBoth ? 1 : kConsumers};
  }
  __device__ Ticket peek(Ticket ticket) {
    ticket.filled = warp_agrees(is_filled(ticket));
    return ticket;
  }
  __device__ void wait(const Ticket& ticket) {
    if (!ticket.filled) await(ticket);
    took(ticket);
  }
  // The parts of `wait`, for a reader that decides on several slots with one branch.
  __device__ bool is_filled(const Ticket& ticket) {
    return ring_.full[ticket.barrier].passed(parities_ >> ticket.barrier & 1);
  }
  __device__ void await(const Ticket& ticket) {
    ring_.full[ticket.barrier].wait(parities_ >> ticket.barrier & 1);
  }
  __device__ void took(const Ticket& ticket) { parities_ ^= 1u << ticket.barrier; }
  __device__ Ticket wait(int ahead, int audience) {
    wait(ticket(ahead, audience));
    return ticket(ahead, audience);
  }
  __device__ void release(const Ticket& ticket) {
    ring_.empty[ticket.slot].arrive_warp(ticket.arrivals);
  }
  __device__ uint32_t position() const { return position_; }
  __device__ void advance(int slots) { position_ += slots; }

 private:
  Ring<kSlots>& ring_;
  uint32_t position_ = 0, parities_ = 0;
};

}  // namespace attn
