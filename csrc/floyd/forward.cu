// floyd's forward on a small graph. The scores never leave the cluster.
#include "directions.h"
#include "floyd/exchange.cuh"
#include "floyd/launch.cuh"
#include "floyd/matmuls.cuh"
#include "floyd/scores.cuh"
#include "hopper/exp2.cuh"

namespace attn::floyd {

// A cell holds the k_jk scores, and then the weights in their place.
template <int kBlocks>
using ForwardExchange = Exchange<kBlocks, 2 * kBlocks>;

__device__ __forceinline__ void write_statistics(const Graph& graph, int k, float lse, float peak) {
  graph.call.lse[graph.statistics() + k] = lse;
  if (graph.call.row_max) graph.call.row_max[graph.statistics() + k] = peak;
}

__device__ __forceinline__ void clear_output_padding(const Graph& graph) {
  const AttnFloydCall& call = graph.call;
  if (graph.node >= call.rows) return;
  const Slice out = graph.to_row_of(call.out, graph.columns, Use::kLast);
  out.clear_padding(call.columns);
#pragma unroll 1
  for (int k = out.rows + lane(); k < call.columns; k += 32) {
    write_statistics(graph, k, -CUDART_INF_F, -CUDART_INF_F);
  }
}

// Turns the scores of one k into its weights. Returns their peak, and the sum below it.
template <size_t kCount>
__device__ __forceinline__ float2 softmax(std::array<float, kCount>& scores) {
  float peak = scores[0], total = 0;
#pragma unroll
  for (float score : scores) peak = fmaxf(peak, score);
  peak = row_max(peak);
  const float shift = peak == -CUDART_INF_F ? 0 : peak;
#pragma unroll
  for (float& score : scores) total += score = fast_exp2((score - shift) * kLog2E);
  total = row_sum(total);
  // The total is at least 1, or else the row is empty.
  const float inverse = fast_inverse(fmaxf(total, 1));
#pragma unroll
  for (float& score : scores) score *= inverse;
  return {peak, total};
}

template <class T, int kBlocks>
__global__ void __launch_bounds__(32 * kForwardWarps<kBlocks>, 1)
    small_graph_forward(const __grid_constant__ AttnFloydCall call) {
  using Loaded = Operand<kBlocks>;
  const Graph graph(call);
  const int I = graph.rows, K = graph.columns, J = graph.pivots;
  if (call.lengths.data) clear_output_padding(graph);
  if (!graph.has_row() && !graph.has_column()) return;
  const ForwardExchange<kBlocks> exchange(graph);

  // As the column k: the jk term of the scores.
  const auto jk = inner_products<T>(Loaded(graph.column_of(call.q, I, Use::kAgain)),
                                    Loaded(graph.column_of(call.k_jk, J, Use::kLast)));
  const Loaded k_ij(graph.row_of(call.k_ij, J, Use::kLast));
  await_others();
#pragma unroll
  for (int block = 0; block < kBlocks; ++block) exchange.template send<0>(block, jk.row(block));

  // As the row i: the other term, the softmax, and the ij term of the output.
  const auto ij = inner_products<T>(Loaded(graph.row_of(call.q, K, Use::kLast)), k_ij);
  Visibility<kBlocks> visibility(graph);
  const Dropout dropout(graph);
  exchange.receive();
  exchange.add_scores(ij);
  Loaded v_ij(graph.row_of(call.v_ij, J, Use::kLast));
  RowPairs<kBlocks> statistics;
#pragma unroll 1
  for (int block = 0; block * kBlock < K; ++block) {
    auto scores = exchange.cell(block).template load<0, LaneRow<kBlocks>>();
    finish_scores<kBlocks>(graph, visibility.next(), block, scores, [](int, float) {});
    statistics.set(block, softmax(scores));
    if (dropout.active()) {
      dropout.draw<kBlocks>(block, [&](int n, bool kept) { scores[n] = kept ? scores[n] : 0; });
    }
    exchange.cell(block).template store<0>(pack<T>(scores));
  }
  statistics.for_own_rows([&](int k, float2 pair) {
    if (graph.has_row() && k < K) write_statistics(graph, k, pair.x + __logf(pair.y), pair.x);
  });
  weighted_sums<T>(exchange.row_weights(0), v_ij, call.keep_scale, Write::kSet,
                   graph.to_row_of(call.out, K, Use::kAgain));
  publish_and_arrive();

  // As the column k again: the other term of the output.
  Loaded v_jk(graph.column_of(call.v_jk, J, Use::kLast));
  await_others();
  weighted_sums<T>(exchange.column_weights(0), v_jk, call.keep_scale, Write::kAdd,
                   graph.to_column_of(call.out, I));
  leave_together();
}

void forward(const AttnFloydCall& call) {
  with_format(call, [&](auto element, auto blocks) {
    constexpr int kBlocks = decltype(blocks)::value;
    launch_clusters(small_graph_forward<decltype(element), kBlocks>,
                    ForwardExchange<kBlocks>::kNodeBytes, kAnyNumber, call);
  });
}

}  // namespace attn::floyd
