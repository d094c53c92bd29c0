// Reads the caller's keys and values, a half unit to a warp. Padding is never read.
#pragma once

#include "eight_bit/numbers.cuh"
#include "hopper/store.cuh"

namespace attn::eight_bit {

template <class Schedule>
struct Source {
  AttnTensor k, v;
  Schedule schedule;
};

// Neighbouring lanes take the pieces of one row, so a warp reads kRowsAtOnce rows at a time.
template <class T>
class HalfReader {
 public:
  static constexpr int kRowLanes = kHeadSize / Piece<T>::kChannels, kRowsAtOnce = 32 / kRowLanes;
  static constexpr int kReads = kHalfUnitTokens / kRowsAtOnce;

  static __device__ int channel() { return lane_index() % kRowLanes * Piece<T>::kChannels; }
  static __device__ int row_in_read() { return lane_index() / kRowLanes; }

  template <class Schedule>
  static __device__ int valid_rows(const Schedule& schedule, const Planes& planes, int plane,
                                   int half_unit) {
    const Unit unit = schedule.candidate(uint32_t(plane) / planes.heads, half_unit / 2);
    return kHalfUnitTokens - Visit{unit}.pad(half_unit % 2);
  }

  template <class Schedule>
  __device__ HalfReader(const Schedule& schedule, const Planes& planes, int plane, int half_unit)
      : batch_(uint32_t(plane) / planes.heads), head_(uint32_t(plane) % planes.heads) {
    unit = schedule.candidate(batch_, half_unit / 2);
    pad = Visit{unit}.pad(half_unit % 2);
    const int row = half_unit % 2 * kHalfUnitTokens + lane_index();
    token_ = lane_index() < pad ? 0 : schedule.visited_layout().token(unit, row);
  }

  // Zeros for a row that is padding. The whole warp calls it.
  __device__ __forceinline__ Piece<T> read(const AttnTensor& tensor, int row) const {
    const T* source = row_of<T>(tensor, batch_, head_, __shfl_sync(~0u, token_, row)) + channel();
    const uint4 bits = row < pad ? uint4{} : __ldg(reinterpret_cast<const uint4*>(source));
    return {{bits.x, bits.y, bits.z, bits.w}};
  }

  Unit unit;
  int pad;

 private:
  int batch_, head_, token_;
};

}  // namespace attn::eight_bit
