// Synchronisation inside a thread block of one producer and two consumer warpgroups.
#pragma once

#include <cutlass/arch/barrier.h>
#include <cutlass/arch/reg_reconfig.h>
#include <cute/arch/cluster_sm90.hpp>

namespace attn {

constexpr int kWarpgroupThreads = 128;
constexpr int kConsumers = 2;
constexpr int kConsumerThreads = kConsumers * kWarpgroupThreads;
constexpr int kBlockThreads = (1 + kConsumers) * kWarpgroupThreads;

// Hardware barriers: one for each consumer, the queue's, and one for each consumer's turn.
constexpr int kQueueBarrier = kConsumers, kTurnBarriers = kQueueBarrier + 1;

__device__ __forceinline__ int lane_index() { return threadIdx.x % 32; }

// Tells the compiler that a value is the same across the warp, so that it and all that follows from
// it can live in uniform registers, where wgmma and TMA want their operands.
template <class Integer>
__device__ __forceinline__ Integer uniform(Integer value, int from_lane = 0) {
  return __shfl_sync(~0u, value, from_lane);
}

// The same for a branch. A loop that ptxas suspects of diverging gets no uniform registers.
__device__ __forceinline__ bool warp_agrees(bool condition) { return __all_sync(~0u, condition); }

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return cute::cast_smem_ptr_to_uint(pointer);
}

struct Barrier {
  using Cutlass = cutlass::arch::ClusterTransactionBarrier;
  uint64_t state;

  __device__ void init(int arrivals) { Cutlass::init(&state, arrivals); }
  __device__ void arrive_expecting(int bytes) { Cutlass::arrive_and_expect_tx(&state, bytes); }
  __device__ void expect(int bytes) { Cutlass::expect_transaction(&state, bytes); }

  // The phase also waits for this thread's cp.async copies so far.
  __device__ void expect_copies() {
    asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(shared_address(&state))
                 : "memory");
  }

  // One arrival for the warp, after all that its lanes have done.
  __device__ void arrive_once() {
    __syncwarp();
    if (cute::elect_one_sync()) arrive_expecting(0);
  }

  // Every lane arrives, `count` times. One lane could speak for the warp, but racecheck cannot
  // follow that.
  __device__ void arrive_warp(int count = 1) {
    __syncwarp();
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(&state)),
                 "r"(count)
                 : "memory");
  }

  // Whether `wait` would return at once.
  __device__ bool passed(uint32_t parity) { return Cutlass::test_wait(&state, parity, 1); }

  __device__ void wait(uint32_t parity) {
    Cutlass::wait(&state, parity);
    asm volatile("" ::: "memory");
  }
};

__device__ __forceinline__ void sync_warpgroup(int consumer) {
  cutlass::arch::NamedBarrier::sync(kWarpgroupThreads, consumer);
}

// Consumers that take turns at their matmuls do not meet in their softmaxes either.
__device__ __forceinline__ void await_turn(int consumer) {
  cutlass::arch::NamedBarrier::sync(kConsumerThreads, kTurnBarriers + consumer);
}
__device__ __forceinline__ void pass_turn(int consumer) {
  cutlass::arch::NamedBarrier::arrive(kConsumerThreads, kTurnBarriers + 1 - consumer);
}

// The body of a kernel: the first warpgroup produces, and hands most of its registers to the
// others.
template <class Storage, class Produce, class Consume>
__device__ __forceinline__ void specialize_warps(Produce produce, Consume consume) {
  constexpr int kProducerRegisters = 56, kConsumerRegisters = 224;
  extern __shared__ __align__(1024) uint8_t shared_memory[];
  Storage& storage = *reinterpret_cast<Storage*>(shared_memory);
  if (threadIdx.x == 0) {
    storage.init();
    cutlass::arch::fence_view_async_shared();
  }
  __syncthreads();

  const int warp = uniform(threadIdx.x / 32);
  if (warp < 4) {
    cutlass::arch::warpgroup_reg_dealloc<kProducerRegisters>();
    produce(storage, warp);
  } else {
    cutlass::arch::warpgroup_reg_alloc<kConsumerRegisters>();
    // Hides where the address comes from, or ptxas would read a slow special register at each step.
    void* same = __cvta_shared_to_generic(uniform(shared_address(&storage)));
    consume(*static_cast<Storage*>(same), warp / 4 - 1);
  }
}

}  // namespace attn
