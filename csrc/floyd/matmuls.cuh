// The products of one warp. Each walks the channels, so the head size is a run-time value.
#pragma once

#include "floyd/slices.cuh"

namespace attn::floyd {

// Calls `use(left, right)` for each pair of panels past those that the operands hold.
template <int kBlocks, class Use>
__device__ __forceinline__ void later_panels(const Operand<kBlocks>& left,
                                             const Operand<kBlocks>& right, Use use) {
#pragma unroll 1
  for (int channel = left.kChannels; channel < left.slice.channels; channel += kPanelChannels) {
    Panel<kBlocks> a[1], b[1];
    load_panels(a, left.slice, channel);
    load_panels(b, right.slice, channel);
    use(a[0], b[0]);
  }
}

// left . right^T
template <class T, int kBlocks>
__device__ __forceinline__ Products<kBlocks> inner_products(const Operand<kBlocks>& left,
                                                            const Operand<kBlocks>& right) {
  Products<kBlocks> result;
  auto add_rows = [&](int row, const Panel<kBlocks>& a, const Panel<kBlocks>& b) {
#pragma unroll
    for (int word = 0; word < 4; word += 2) {
#pragma unroll
      for (int column = 0; column < kBlocks; ++column) {
        multiply<T>(result.sums[row / 2][column], a.pair(row, word), b.words[column][word],
                    a.pair(row, word + 1), b.words[column][word + 1]);
      }
    }
  };
  // Row by row, so that the sums take the registers that `left` gives up.
#pragma unroll
  for (int row = 0; row < kBlocks; row += 2) {
#pragma unroll
    for (int p = 0; p < left.kPanels; ++p) add_rows(row, left.panels[p], right.panels[p]);
  }
  later_panels(left, right, [&](const Panel<kBlocks>& a, const Panel<kBlocks>& b) {
#pragma unroll
    for (int row = 0; row < kBlocks; row += 2) add_rows(row, a, b);
  });
  return result;
}

// Each row of `left` times the same row of `right`, for the lane's row in every block.
template <class T, int kBlocks>
__device__ __forceinline__ void row_products(const Operand<kBlocks>& left,
                                             const Operand<kBlocks>& right,
                                             float (&result)[kBlocks]) {
  // The diagonal of a block's product with itself takes fewer instructions than scalar sums.
  auto add = [&](const Panel<kBlocks>& a, const Panel<kBlocks>& b) {
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      const uint32_t *x = a.words[block], *y = b.words[block];
      Sums even = {}, odd = {};
      multiply<T>(even, {x[0], x[1]}, y[0]);
      multiply<T>(even, {x[2], x[3]}, y[2]);
      multiply<T>(odd, {x[0], x[1]}, y[1]);
      multiply<T>(odd, {x[2], x[3]}, y[3]);
      result[block] += lane_row() % 2 ? even.upper.y + odd.lower.y : even.upper.x + odd.lower.x;
    }
  };
#pragma unroll
  for (float& sum : result) sum = 0;
#pragma unroll
  for (int p = 0; p < left.kPanels; ++p) add(left.panels[p], right.panels[p]);
  later_panels(left, right, add);
#pragma unroll
  for (float& sum : result) sum = __shfl_sync(~0u, sum, lane_row() / 2, 4);
}

template <class T, int kBlocks>
__device__ __forceinline__ void weigh_panel(const Weights<kBlocks>& weights, Panel<kBlocks> values,
                                            float factor, const PanelWriter<T>& writer) {
#pragma unroll
  for (auto& block : values.words) {
#pragma unroll
    for (uint32_t& word : block) word = transposed(word);
  }
#pragma unroll
  for (int row = 0; row < kBlocks; row += 2) {
    Sums sums[4] = {};
#pragma unroll
    for (int inner = 0; inner < kBlocks; inner += 2) {
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        if (inner + 1 < kBlocks) {
          multiply<T>(sums[word], weights.pair(row, inner), values.words[inner][word],
                      weights.pair(row, inner + 1), values.words[inner + 1][word]);
        } else {
          multiply<T>(sums[word], weights.pair(row, inner), values.words[inner][word]);
        }
      }
    }
#pragma unroll
    for (int block = row; block < row + 2 && block < kBlocks; ++block) {
      uint32_t words[4];
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        const float2 sum = block == row ? sums[word].upper : sums[word].lower;
        words[word] = pack<T>(factor * sum.x, factor * sum.y);
      }
      writer.write(block, words);
    }
  }
}

// Writes or adds factor * weights . values. The weights of the values' padding must be 0.
// The factor stays out of the weights: rounded with it, a weight of 1 would no longer be exact.
template <class T, int kBlocks>
__device__ __forceinline__ void weighted_sums(const Weights<kBlocks>& weights,
                                              Operand<kBlocks>& values, float factor, Write how,
                                              const Slice& result) {
#pragma unroll 1
  for (int channel = 0;;) {
    weigh_panel(weights, values.panels[0], factor, PanelWriter<T>(how, result, channel));
    channel += kPanelChannels;
    if (channel >= result.channels) return;
    if (channel % values.kChannels) {
      values.panels[0] = values.panels[1];
    } else {
      load_panels(values.panels, values.slice, channel);
    }
  }
}

}  // namespace attn::floyd
