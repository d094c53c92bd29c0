// Synchronisation inside a thread block of one producer and two consumer warpgroups.
#pragma once

#include <cutlass/arch/barrier.h>
#include <cutlass/arch/reg_reconfig.h>
#include <cute/arch/cluster_sm90.hpp>

#ifndef PRODUCER_REGS
#define PRODUCER_REGS 56
#endif
namespace attn {

constexpr int kWarpgroupThreads = 128;
constexpr int kConsumers = 2;
constexpr int kConsumerWarps = 4 * kConsumers;
constexpr int kBlockThreads = (1 + kConsumers) * kWarpgroupThreads;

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

  // One lane arrives for its warp, `count` times.
  __device__ void arrive_warp(int count = 1) {
    __syncwarp();
    if (lane_index() == 0) {
      asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(&state)),
                   "r"(count)
                   : "memory");
    }
  }

  __device__ void wait(uint32_t parity) {
    Cutlass::wait(&state, parity);
    asm volatile("" ::: "memory");
  }
};

__device__ __forceinline__ void sync_warpgroup(int consumer) {
  cutlass::arch::NamedBarrier::sync(kWarpgroupThreads, kConsumers + consumer);
}

// Makes the consumers issue their matmuls in turn, so that one's softmax runs under the other's
// matmuls. Both must take the same number of turns.
class Turns {
 public:
  __device__ explicit Turns(int consumer) : consumer_(consumer) {
    if (consumer == 1) pass();
  }
  __device__ void take() const { cutlass::arch::NamedBarrier::sync(kThreads, consumer_); }
  __device__ void pass() const { cutlass::arch::NamedBarrier::arrive(kThreads, 1 - consumer_); }

 private:
  static constexpr int kThreads = kConsumers * kWarpgroupThreads;
  int consumer_;
};

// The body of a kernel: one warp produces, and its warpgroup hands its registers to the consumers.
template <class Storage, class Produce, class Consume>
__device__ __forceinline__ void specialize_warps(Produce produce, Consume consume) {
  extern __shared__ __align__(1024) uint8_t shared_memory[];
  Storage& storage = *reinterpret_cast<Storage*>(shared_memory);
  if (threadIdx.x == 0) {
    storage.init();
    cutlass::arch::fence_view_async_shared();
  }
  __syncthreads();

  const int warp = uniform(threadIdx.x / 32);
  if (warp < 4) {
    cutlass::arch::warpgroup_reg_dealloc<PRODUCER_REGS>();
    if (warp == 0) produce(storage);
  } else {
    cutlass::arch::warpgroup_reg_alloc<(504 - PRODUCER_REGS) / 2>();
    consume(storage, warp / 4 - 1);
  }
}

}  // namespace attn
