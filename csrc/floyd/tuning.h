// What was chosen by timing, on an H200. kBlocks is the graph's size in blocks of 8 nodes.
#pragma once

namespace attn::floyd {

// Small thread blocks pack the multiprocessors best, and those of different graphs overlap their
// phases. Past 32 nodes this takes clusters larger than the portable 8.
constexpr int kBlockWarps = 4;

// The warps on a multiprocessor, which sets their registers. With more, spills cost what they gain.
template <int kBlocks>
constexpr int kBackwardWarps = kBlocks <= 2   ? 24
                               : kBlocks == 3 ? 20
                               : kBlocks <= 5 ? 16
                               : kBlocks == 6 ? 12
                                              : 8;
template <int kBlocks>
constexpr int kForwardWarps = kBlocks == 7 ? 12 : kBackwardWarps<kBlocks>;

// At 5 blocks the registers are so tight that a loop would spill.
template <int kBlocks>
constexpr int kGradientsUnrolled = kBlocks == 5 ? 3 : 1;

constexpr int kAnyNumber = 0;

// The backward reads some tensors four times. With wide heads, L2 holds them for fewer graphs.
inline int most_backward_blocks(int head_size) { return head_size > 64 ? 3 : kAnyNumber; }

}  // namespace attn::floyd
