// Tiles of 16-bit values in shared memory, and the wgmma calls on them.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/copy_sm90.hpp>
#include <cute/arch/mma_sm90_desc.hpp>
#include <cute/arch/mma_sm90_gmma.hpp>
#include <type_traits>
#include <utility>

#include "hopper/barrier.cuh"
#include "schedule/unit.h"

namespace attn {

constexpr int kPanelColumns = 64;
constexpr int kPanelRowBytes = 128;
constexpr int kMmaDepth = 16;

// Stored as panels of 64 columns, each in the 128-byte swizzle that TMA writes and wgmma reads.
template <int kRows, int kColumns>
struct alignas(1024) Tile {
  static constexpr int kPanels = kColumns / kPanelColumns;
  static constexpr int kPanelBytes = kRows * kPanelRowBytes;
  uint8_t bytes[kPanels * kPanelBytes];

  // Of eight columns, from a multiple of eight.
  static __device__ int offset(uint32_t row, uint32_t column) {
    return column / kPanelColumns * kPanelBytes + row * kPanelRowBytes +
           ((column % kPanelColumns / 8) ^ (row % 8)) * 16;
  }
};

using Major = cute::SM90::GMMA::Major;

// A tile as a wgmma operand. Major::K sums over its columns, Major::MN over its rows.
template <Major kOrder, int kPanelBytes>
struct Operand {
  static constexpr Major kMajor = kOrder;
  uint32_t start;  // In units of 16 bytes.

  __device__ uint64_t descriptor(int slice) const {
    const int first = slice * kMmaDepth;
    const int bytes = kMajor == Major::K
                          ? first / kPanelColumns * kPanelBytes + first % kPanelColumns * 2
                          : first * kPanelRowBytes;
    constexpr uint32_t kPanelStride = (kMajor == Major::K ? 1 : kPanelBytes / 16) << 16;
    constexpr uint64_t kEightRowStride = 8 * kPanelRowBytes / 16, kSwizzle128 = 1;
    return kSwizzle128 << 62 | kEightRowStride << 32 | (start + kPanelStride + bytes / 16);
  }
};

template <Major kMajor, int kRows, int kColumns>
__device__ __forceinline__ auto operand(const Tile<kRows, kColumns>& tile, int row = 0,
                                        uint32_t column = 0) {
  constexpr int kPanelBytes = Tile<kRows, kColumns>::kPanelBytes;
  const int bytes =
      row * kPanelRowBytes + column / kPanelColumns * kPanelBytes + column % kPanelColumns * 2;
  return Operand<kMajor, kPanelBytes>{(shared_address(&tile) + bytes) / 16};
}

// A warpgroup's 64 x kColumns matrix of floats. A thread has two rows, 8 apart, and in each group
// of eight columns two neighbours.
template <int kColumns>
struct Accumulator {
  static constexpr int kSize = kColumns / 2;
  float at[kSize];

  static __device__ int row(int half) {
    return threadIdx.x % kWarpgroupThreads / 32 * 16 + lane_index() / 4 + 8 * half;
  }
  static constexpr __device__ int half_of(int i) { return i / 2 % 2; }
  static constexpr __device__ int column_step(int i) { return i / 4 * 8 + i % 2; }
  static __device__ int column(int i) { return lane_index() % 4 * 2 + column_step(i); }

  __device__ void clear() {
#pragma unroll
    for (int i = 0; i < kSize; ++i) at[i] = 0.f;
  }
  // Keeps the compiler from moving accesses across the start or the end of a wgmma.
  __device__ void pin() {
#pragma unroll
    for (int i = 0; i < kSize; ++i) cute::warpgroup_fence_operand(at[i]);
  }
};

template <class T>
__device__ __forceinline__ uint32_t pack(float low, float high) {
  if constexpr (std::is_same_v<T, half>) {
    const half2 pair = __floats2half2_rn(low, high);
    return reinterpret_cast<const uint32_t&>(pair);
  } else {
    const nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
    return reinterpret_cast<const uint32_t&>(pair);
  }
}

// The same, but what would overflow becomes the largest finite value.
template <class T>
__device__ __forceinline__ uint32_t pack_finite(float low, float high) {
  uint32_t pair;
  if constexpr (std::is_same_v<T, half>) {
    asm("cvt.rn.satfinite.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.satfinite.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

template <class T, class ForHalf, class ForBfloat>
using ByType = std::conditional_t<std::is_same_v<T, half>, ForHalf, ForBfloat>;

template <class T>
using Pair = ByType<T, half2, nv_bfloat162>;

// The same matrix in 16 bits, two values to a register: wgmma's left operand.
template <class T, int kColumns>
struct Fragment {
  static constexpr int kSize = kColumns / 4;
  uint32_t at[kSize];

  __device__ void round_from(const Accumulator<kColumns>& source) {
#pragma unroll
    for (int i = 0; i < kSize; ++i) at[i] = pack<T>(source.at[2 * i], source.at[2 * i + 1]);
  }

  template <int kRows>
  __device__ void load(const Tile<kRows, kColumns>& tile, int first_row) {
#pragma unroll
    for (int i = 0; i < kSize; i += 4) {
      const void* source = matrix_row(tile, first_row, i);
      cute::SM75_U32x4_LDSM_N::copy(*reinterpret_cast<const cute::uint128_t*>(source), at[i],
                                    at[i + 1], at[i + 2], at[i + 3]);
    }
  }

  template <int kRows>
  __device__ void store(Tile<kRows, kColumns>& tile, int first_row) const {
#pragma unroll
    for (int i = 0; i < kSize; i += 4) {
      void* target = matrix_row(tile, first_row, i);
      cute::SM90_U32x4_STSM_N::copy(at[i], at[i + 1], at[i + 2], at[i + 3],
                                    *reinterpret_cast<cute::uint128_t*>(target));
    }
  }

  __device__ void multiply(float factor) {
    const uint32_t factors = pack<T>(factor, factor);
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      Pair<T>& pair = reinterpret_cast<Pair<T>&>(at[i]);
      pair = __hmul2(pair, reinterpret_cast<const Pair<T>&>(factors));
    }
  }

  __device__ void pin() {
#pragma unroll
    for (int i = 0; i < kSize; ++i) cute::warpgroup_fence_operand(at[i]);
  }

 private:
  // The row that this lane points ldmatrix or stmatrix at, for registers i to i + 3.
  template <int kRows>
  static __device__ void* matrix_row(const Tile<kRows, kColumns>& tile, int first_row, int i) {
    const int row = first_row + threadIdx.x % kWarpgroupThreads / 32 * 16 + lane_index() % 16;
    const uint32_t first = shared_address(&tile) + tile.offset(row, lane_index() / 16 * 8);
    const int column = 4 * i;
    return __cvta_shared_to_generic((first ^ column % kPanelColumns * 2) +
                                    column / kPanelColumns * tile.kPanelBytes);
  }
};

// Goes between a thread's stores to a tile and the barrier after which wgmma reads it.
__device__ __forceinline__ void fence_for_wgmma() { cutlass::arch::fence_view_async_shared(); }

namespace detail {

namespace gmma = cute::SM90::GMMA;

template <int kColumns, Major kA, Major kB>
struct Atoms;

#define ATTN_ATOMS(N)                                                       \
  template <Major kA, Major kB>                                             \
  struct Atoms<N, kA, kB> {                                                 \
    template <class T>                                                      \
    using Shared = ByType<T, gmma::MMA_64x##N##x16_F32F16F16_SS<kA, kB>,    \
                          gmma::MMA_64x##N##x16_F32BF16BF16_SS<kA, kB>>;    \
    template <class T>                                                      \
    using Registers = ByType<T, gmma::MMA_64x##N##x16_F32F16F16_RS<kA, kB>, \
                             gmma::MMA_64x##N##x16_F32BF16BF16_RS<kA, kB>>; \
  };
ATTN_ATOMS(32)
ATTN_ATOMS(64)
ATTN_ATOMS(128)
#undef ATTN_ATOMS

template <class Atom, class Sum, size_t... kIndex, class... Inputs>
__device__ __forceinline__ void issue(Sum* sums, bool add, std::index_sequence<kIndex...>,
                                      Inputs... inputs) {
  Atom::fma(inputs..., sums[kIndex]..., add ? gmma::ScaleOut::One : gmma::ScaleOut::Zero);
}

}  // namespace detail

enum class Into { kOverwrite, kAdd };

// Starts `sums (+)= a * b` as one wgmma group. `a` is a Fragment or an Operand.
template <class T, int kDepth, int kColumns, class A, class B>
__device__ __forceinline__ void start_matmul(Accumulator<kColumns>& sums, Into into, A&& a, B b) {
  constexpr bool kFromRegisters = std::is_same_v<std::decay_t<A>, Fragment<T, kDepth>>;
  constexpr auto kEach = std::make_index_sequence<Accumulator<kColumns>::kSize>();
  if constexpr (kFromRegisters) a.pin();
  if (into == Into::kAdd) sums.pin();
  cute::warpgroup_arrive();
#pragma unroll
  for (int i = 0; i < kDepth / kMmaDepth; ++i) {
    const bool add = into == Into::kAdd || i > 0;
    if constexpr (kFromRegisters) {
      using Atoms = detail::Atoms<kColumns, Major::K, B::kMajor>;
      detail::issue<typename Atoms::template Registers<T>>(sums.at, add, kEach, a.at[4 * i],
                                                           a.at[4 * i + 1], a.at[4 * i + 2],
                                                           a.at[4 * i + 3], b.descriptor(i));
    } else {
      using Atoms = detail::Atoms<kColumns, std::decay_t<A>::kMajor, B::kMajor>;
      detail::issue<typename Atoms::template Shared<T>>(sums.at, add, kEach, a.descriptor(i),
                                                        b.descriptor(i));
    }
  }
  cute::warpgroup_commit_batch();
}

// Waits for all but the latest kPending matmuls; `finished` are their results.
template <int kPending, class... Accumulators>
__device__ __forceinline__ void finish_matmuls(Accumulators&... finished) {
  cute::warpgroup_wait<kPending>();
  (finished.pin(), ...);
}

}  // namespace attn
