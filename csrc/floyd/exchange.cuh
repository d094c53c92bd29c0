// The cluster's shared memory, where products batched over k meet those batched over i.
//
// Each pair (i, k) has a cell, in the block whose warp takes node i. A cell holds kWords words for
// each of the four lanes that share a row of pivots, and no other lane touches them.
#pragma once

#include "floyd/graph.cuh"
#include "floyd/tuning.h"

namespace attn::floyd {

// The cluster's barrier comes in halves, so that a warp can work while the others catch up. A warp
// that has left counts as arrived.
__device__ __forceinline__ void arrive() {
  asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
}
// This waits for the warp's stores, and for its loads too.
__device__ __forceinline__ void publish_and_arrive() {
  asm volatile("barrier.cluster.arrive.release.aligned;" ::: "memory");
}
__device__ __forceinline__ void await_others() {
  asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
}
// A block's memory must outlast the others' reads. Those are over: their values have been used.
__device__ __forceinline__ void leave_together() {
  arrive();
  await_others();
}

// One lane's words of a cell. They lie in groups of four, so that it moves 16 bytes at once.
template <int kBlocks>
struct Cell {
  static constexpr int kRowBytes = 64, kGroupBytes = kBlocks * kBlock * kRowBytes;
  char* address;

  static constexpr __device__ int offset(int word) { return word / 4 * kGroupBytes + word % 4 * 4; }

  // A word holds fp32 at one time, and 16-bit pairs at another.
  template <int kWidth, class Word>
  struct __attribute__((may_alias, aligned(4 * kWidth))) Piece {
    Word words[kWidth];
  };

  // Cuts `words`, which start at kFirst in the cell, into the widest aligned pieces.
  template <int kFirst, int kCount, class Word, class Move>
  static __device__ __forceinline__ void in_pieces(Word* words, Move move) {
    if constexpr (kCount > 0) {
      constexpr int kWidth = kFirst % 4 == 0 && kCount >= 4   ? 4
                             : kFirst % 2 == 0 && kCount >= 2 ? 2
                                                              : 1;
      move(offset(kFirst), words, Piece<kWidth, Word>{});
      in_pieces<kFirst + kWidth, kCount - kWidth>(words + kWidth, move);
    }
  }

  template <int kFirst, class Row>
  __device__ __forceinline__ Row load() const {
    Row row;
    in_pieces<kFirst, sizeof(Row) / 4>(row.data(), [&](int at, auto* words, auto piece) {
      piece = *reinterpret_cast<const decltype(piece)*>(address + at);
#pragma unroll
      for (auto word : piece.words) *words++ = word;
    });
    return row;
  }

  __device__ __forceinline__ PackedRow<kBlocks> packed_row(int group) const {
    return Cell{address + group * kGroupBytes}.load<0, PackedRow<kBlocks>>();
  }

  template <int kFirst, class Row>
  __device__ __forceinline__ void store(Row row) const {
    in_pieces<kFirst, sizeof(Row) / 4>(row.data(), [&](int at, auto* words, auto piece) {
#pragma unroll
      for (auto& word : piece.words) word = *words++;
      *reinterpret_cast<decltype(piece)*>(address + at) = piece;
    });
  }
};

// Every word of a cell is first sent to it by the warp of its k. The fp32 scores come first.
template <int kBlocks, int kWords>
class Exchange {
  using Cell = floyd::Cell<kBlocks>;
  static constexpr int kCellBytes = (kWords + 3) / 4 * Cell::kGroupBytes;

 public:
  // The spare row holds the node's barrier, and puts neighbouring nodes' cells in different banks.
  static constexpr int kNodeBytes = kCellBytes + Cell::kRowBytes;

  // Nothing may be sent before the next `await_others`.
  __device__ __forceinline__ explicit Exchange(const Graph& graph) : graph(graph) {
    if (lane() == 0) {
      asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(own_barrier()) : "memory");
      asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(own_barrier()),
                   "r"(graph.has_row() ? graph.columns * kWords * 16 : 0)
                   : "memory");
      asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }
    __syncwarp();
    arrive();
  }

  // To the cell (i, node), for the lane's i in a block of rows.
  template <int kFirst, class Row>
  __device__ __forceinline__ void send(int block, Row row) const {
    if (!column_has(block)) return;
    const Owner owner(block);
    uint32_t cells;
    asm("mapa.shared::cluster.u32 %0, %1, %2;"
        : "=r"(cells)
        : "r"(shared_address(node_cells(owner.warp))), "r"(owner.rank));
    const uint32_t cell = cells + lane_offset(graph.node), barrier = cells + kCellBytes;
    Cell::template in_pieces<kFirst, sizeof(Row) / 4>(row.data(), [&](int at, auto* w, auto piece) {
#define ATTN_SEND "st.async.shared::cluster.mbarrier::complete_tx::bytes"
      if constexpr (sizeof(piece) == 16) {
        asm volatile(ATTN_SEND ".v4.b32 [%0], {%2,%3,%4,%5}, [%1];" ::"r"(cell + at), "r"(barrier),
                     "r"(bits(w[0])), "r"(bits(w[1])), "r"(bits(w[2])), "r"(bits(w[3])));
      } else if constexpr (sizeof(piece) == 8) {
        asm volatile(ATTN_SEND ".v2.b32 [%0], {%2,%3}, [%1];" ::"r"(cell + at), "r"(barrier),
                     "r"(bits(w[0])), "r"(bits(w[1])));
      } else {
        asm volatile(ATTN_SEND ".b32 [%0], %2, [%1];" ::"r"(cell + at), "r"(barrier),
                     "r"(bits(w[0])));
      }
#undef ATTN_SEND
    });
  }

  // Until the cells of the warp's row are filled.
  __device__ __forceinline__ void receive() const {
    asm volatile(
        "{ .reg .pred done; retry: mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 done, "
        "[%0], 0;"
        "@!done bra retry; }" ::"r"(own_barrier())
        : "memory");
    __syncwarp();
  }

  // The cell (node, k), for the lane's k in a block of rows.
  __device__ __forceinline__ Cell cell(int block) const {
    return {own_cells() + lane_offset(block * kBlock + lane_row())};
  }

  __device__ __forceinline__ void add_scores(const Products<kBlocks>& products) const {
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      auto scores = cell(block).template load<0, LaneRow<kBlocks>>();
#pragma unroll
      for (int n = 0; n < 2 * kBlocks; ++n) scores[n] += products.row(block)[n];
      cell(block).template store<0>(scores);
    }
  }

  // The 16-bit [k, j] square that starts a group of the row's cells. Its padding is 0.
  __device__ __forceinline__ Weights<kBlocks> row_weights(int group) const {
    Weights<kBlocks> weights;
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      if (block * kBlock + lane_row() >= graph.columns) continue;
      weights.blocks[block] = cell(block).packed_row(group);
    }
    return weights;
  }

  // The same for the column's [i, j] square, from all over the cluster.
  __device__ __forceinline__ Weights<kBlocks> column_weights(int group) const {
    Weights<kBlocks> weights;
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      if (!column_has(block)) continue;
      const Owner owner(block);
      char* here = node_cells(owner.warp) + lane_offset(graph.node);
      const Cell there{static_cast<char*>(__cluster_map_shared_rank(here, owner.rank))};
      weights.blocks[block] = there.packed_row(group);
    }
    return weights;
  }

 private:
  const Graph& graph;

  // Who takes the lane's i in a block of rows.
  struct Owner {
    unsigned rank, warp;

    __device__ __forceinline__ explicit Owner(int block) {
      const unsigned i = block * kBlock + lane_row();
      rank = i / kBlockWarps;
      warp = i % kBlockWarps;
    }
  };

  __device__ __forceinline__ bool column_has(int block) const {
    return block * kBlock + lane_row() < (graph.has_column() ? graph.rows : 0);
  }

  static __device__ __forceinline__ char* node_cells(int warp) {
    extern __shared__ __align__(128) char cells[];
    return cells + warp * kNodeBytes;
  }
  static __device__ __forceinline__ int lane_offset(int k) {
    return k * Cell::kRowBytes + lane_in_row() * 16;
  }
  __device__ __forceinline__ char* own_cells() const {
    return node_cells(unsigned(graph.node) % kBlockWarps);
  }
  __device__ __forceinline__ uint32_t own_barrier() const {
    return shared_address(own_cells() + kCellBytes);
  }
  static __device__ __forceinline__ uint32_t shared_address(const char* pointer) {
    return __cvta_generic_to_shared(pointer);
  }
  static __device__ __forceinline__ uint32_t bits(uint32_t word) { return word; }
  static __device__ __forceinline__ uint32_t bits(float word) { return __float_as_uint(word); }
};

}  // namespace attn::floyd
