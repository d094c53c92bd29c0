// The [N,D] matrices that a warp works on, moved straight between global memory and registers.
#pragma once

#include <cute/arch/copy_sm90_desc.hpp>

#include "floyd/fragments.cuh"

namespace attn::floyd {

constexpr int kElementBytes = 2, kLaneChannels = 8, kPanelChannels = 4 * kLaneChannels;

// Whether the kernel comes back to a slice. L2 is too small to keep the others as well.
enum class Use { kAgain, kLast };

// The compiler would share parts of addresses between the phases, in registers that they lack.
__device__ __forceinline__ char* advanced(char* start, uint32_t steps, uint32_t step_bytes) {
  char* end;
  asm volatile("mad.wide.u32 %0, %1, %2, %3;"
               : "=l"(end)
               : "r"(steps), "r"(step_bytes), "l"(start));
  return end;
}

// One head of a tensor, at one index of either node axis.
struct Slice {
  char* data;
  uint32_t row_bytes;
  int rows;  // Those that are not padding.
  int channels;
  Use use;

  // The lane's 16 bytes in the first block of the panel that starts at `channel`.
  __device__ __forceinline__ char* lane_start(int channel) const {
    char* column = advanced(data, channel + lane_in_row() * kLaneChannels, kElementBytes);
    return advanced(column, lane_row(), row_bytes);
  }

  __device__ __forceinline__ char* at_block(char* lane_start, int block) const {
    return block ? advanced(lane_start, block * kBlock, row_bytes) : lane_start;
  }

  // The lane has a block of that panel if the block starts before this row.
  __device__ __forceinline__ int lane_rows(int channel) const {
    return channel + lane_in_row() * kLaneChannels < channels ? rows - lane_row() : 0;
  }

  __device__ __forceinline__ uint64_t cache_policy() const {
    using Hint = cute::TMA::CacheHintSm90;
    return uint64_t(use == Use::kLast ? Hint::EVICT_FIRST : Hint::EVICT_NORMAL);
  }

  __device__ __forceinline__ void clear_padding(int all_rows) const {
#pragma unroll 1
    for (int row = rows + lane_row(); row < all_rows; row += kBlock) {
      auto* pieces = reinterpret_cast<uint4*>(advanced(data, row, row_bytes));
#pragma unroll 1
      for (int n = lane_in_row(); n < channels / kLaneChannels; n += 4) __stcs(pieces + n, {});
    }
  }
};

// 32 channels of a slice. Each lane moves 16 bytes of a row at once, and takes its four words for
// four blocks. That shuffles the channels, but alike in every operand and result.
template <int kBlocks>
struct Panel {
  uint32_t words[kBlocks][4];

  __device__ __forceinline__ Factors pair(int block, int word) const {
    const uint32_t upper = words[block][word];
    return block + 1 < kBlocks ? gathered(upper, words[block + 1][word]) : gathered(upper);
  }
};

// Loads neighbouring panels. Padding, and channels past the head size, are not read but zero.
template <int kBlocks, int kPanels>
__device__ __forceinline__ void load_panels(Panel<kBlocks> (&panels)[kPanels], const Slice& slice,
                                            int channel) {
  char* const start = slice.lane_start(channel);
#pragma unroll
  for (int block = 0; block < kBlocks; ++block) {
    const char* row = slice.at_block(start, block);
#pragma unroll
    for (int p = 0; p < kPanels; ++p) {
      uint32_t* to = panels[p].words[block];
      to[0] = to[1] = to[2] = to[3] = 0;
      asm volatile(
          "{ .reg .pred real; setp.lt.s32 real, %6, %7;"
          "@real ld.global.L2::cache_hint.L2::128B.v4.u32 {%0,%1,%2,%3}, [%4], %5; }"
          : "+r"(to[0]), "+r"(to[1]), "+r"(to[2]), "+r"(to[3])
          : "l"(row + p * kPanelChannels * kElementBytes), "l"(slice.cache_policy()),
            "r"(block * kBlock), "r"(slice.lane_rows(channel + p * kPanelChannels))
          : "memory");
    }
  }
}

// A slice whose first channels are on their way to registers. Making one early hides that wait.
template <int kBlocks>
struct Operand {
  static constexpr int kPanels = 2, kChannels = kPanels * kPanelChannels;
  Slice slice;
  Panel<kBlocks> panels[kPanels];

  __device__ __forceinline__ explicit Operand(const Slice& slice) : slice(slice) {
    __syncwarp();  // Or ptxas would load before the registers are free, and spill.
    load_panels(panels, slice, 0);
  }
};

enum class Write { kSet, kAdd };

// Writes the blocks of one panel.
template <class T>
class PanelWriter {
  const Write how;
  const Slice& slice;
  char* const start;
  const int rows;

 public:
  __device__ __forceinline__ PanelWriter(Write how, const Slice& slice, int channel)
      : how(how), slice(slice), start(slice.lane_start(channel)), rows(slice.lane_rows(channel)) {}

  __device__ __forceinline__ void write(int block, const uint32_t (&words)[4]) const {
    const char* row = slice.at_block(start, block);
#define ATTN_WRITE(INSTRUCTION, HOW)                                                             \
  asm volatile("{ .reg .pred real; setp.lt.s32 real, %6, %7; @real " INSTRUCTION                 \
               " [%4], {%0,%1,%2,%3}, %5; }" ::"r"(words[0]),                                    \
               "r"(words[1]), "r"(words[2]), "r"(words[3]), "l"(row), "l"(slice.cache_policy()), \
               "r"(block * kBlock), "r"(how == HOW ? rows : 0)                                   \
               : "memory")
    ATTN_WRITE("st.global.L2::cache_hint.v4.u32", Write::kSet);
    // Adding is atomic only because that needs no load: one warp adds, after one has set.
    if constexpr (std::is_same_v<T, half>) {
      ATTN_WRITE("red.global.add.noftz.L2::cache_hint.v4.f16x2", Write::kAdd);
    } else {
      ATTN_WRITE("red.global.add.noftz.L2::cache_hint.v4.bf16x2", Write::kAdd);
    }
#undef ATTN_WRITE
  }
};

}  // namespace attn::floyd
