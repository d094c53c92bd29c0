// The fp32 sums of grad_q, laid out so that a warp's additions to them are contiguous.
#pragma once

#include "hopper/tile.cuh"

namespace attn {

// A thread's part of the sums of a visit's rows, from some column on. `for_each` calls
// use(address, a, b, c, d) for each four of an Accumulator's values that lie together.
template <int kHeadSize, bool kPacked>
class QuerySums;

// Units never overlap, so a unit's sums lie in the order of an Accumulator's registers.
template <int kHeadSize>
class QuerySums<kHeadSize, false> {
 public:
  using Rows = int;  // The unit, counted over all heads.

  static __device__ Rows rows_of(int first_unit, Unit unit) { return first_unit + unit.index(); }

  __device__ QuerySums(float* sums, int64_t unit, int first_column)
      : first_(reinterpret_cast<float4*>(sums + unit * kUnitTokens * kHeadSize) +
               first_column / 8 * kWarpgroupThreads + threadIdx.x % kWarpgroupThreads) {}

  template <class Part, class Use>
  __device__ __forceinline__ void for_each(Part& part, Use use) const {
#pragma unroll
    for (int i = 0; i < Part::kSize; i += 4) {
      auto* at = part.at + i;
      use(first_ + i / 4 * kWarpgroupThreads, at[0], at[1], at[2], at[3]);
    }
  }

 private:
  float4* first_;
};

// A visit's rows in packed order.
struct alignas(8) PackedRows {
  int first_unit;  // Of the head
  Unit unit;

  __device__ bool has(int row) const { return row >= unit.pad(); }
  __device__ int place(int row) const { return unit.index() + row - unit.pad(); }
};

// A visit may start at any place, so four values that lie together are of one row. Eight places
// and 16 columns make 512 bytes.
template <int kHeadSize>
class QuerySums<kHeadSize, true> {
  static constexpr int kEightPlaces = 8 * kHeadSize / 4;

 public:
  using Rows = PackedRows;

  static __device__ Rows rows_of(int first_unit, Unit unit) { return {first_unit, unit}; }

  __device__ QuerySums(float* sums, Rows rows, int first_column) {
    const int row = Accumulator<kHeadSize>::row(0), place = rows.place(row);
    first_ = reinterpret_cast<float4*>(sums) +
             int64_t(rows.first_unit) * (kUnitTokens * kHeadSize / 4) +
             ((place >> 3) * kEightPlaces + first_column * 2 + (place & 7) * 4 + lane_index() % 4);
    present_[0] = rows.has(row), present_[1] = rows.has(row + 8);
  }

  template <class Part, class Use>
  __device__ __forceinline__ void for_each(Part& part, Use use) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (!present_[half]) continue;
#pragma unroll
      for (int i = 0; i < Part::kSize; i += 8) {
        auto* at = part.at + i + 2 * half;
        use(first_ + half * kEightPlaces + i * 4, at[0], at[1], at[4], at[5]);
      }
    }
  }

 private:
  float4* first_;
  bool present_[2];
};

template <class Sums, int kColumns>
__device__ __forceinline__ void add_to(const Sums& sums, const Accumulator<kColumns>& part) {
  sums.for_each(part, [](float4* target, float a, float b, float c, float d) {
    asm volatile("red.relaxed.gpu.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(target), "f"(a),
                 "f"(b), "f"(c), "f"(d)
                 : "memory");
  });
}

}  // namespace attn
