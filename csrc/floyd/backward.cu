// floyd's backward on a small graph. Every sum belongs to one warp, so it is deterministic.
#include "directions.h"
#include "floyd/exchange.cuh"
#include "floyd/launch.cuh"
#include "floyd/matmuls.cuh"
#include "floyd/scores.cuh"
#include "hopper/exp2.cuh"

namespace attn::floyd {

// A cell holds fp32 scores and the weights' gradients in 16 bits, and then, in their place, the
// weights and the scores' gradients.
template <int kBlocks>
struct BackwardExchange : Exchange<kBlocks, 3 * kBlocks> {
  using Exchange<kBlocks, 3 * kBlocks>::Exchange;
  static constexpr int kGradWeights = 2 * kBlocks;
  static constexpr int kWeights = 0, kGradScores = (kBlocks + 3) / 4 * 4;
};

__device__ __forceinline__ void clear_gradient_padding(const Graph& graph) {
  const AttnFloydCall& call = graph.call;
  if (graph.node < call.rows) {
    graph.to_row_of(call.grad_q, graph.columns, Use::kLast).clear_padding(call.columns);
    graph.to_row_of(call.grad_k_ij, graph.pivots, Use::kLast).clear_padding(call.pivots);
    graph.to_row_of(call.grad_v_ij, graph.pivots, Use::kLast).clear_padding(call.pivots);
  }
  if (graph.node < call.columns) {
    graph.to_column_of(call.grad_k_jk, graph.pivots).clear_padding(call.pivots);
    graph.to_column_of(call.grad_v_jk, graph.pivots).clear_padding(call.pivots);
  }
}

// The LSE of each k in the row, and the mean to subtract from its weights' gradients.
template <class T, int kBlocks>
__device__ __forceinline__ RowPairs<kBlocks> lse_and_mean(const Graph& graph,
                                                          const Operand<kBlocks>& grad_out,
                                                          const Operand<kBlocks>& out) {
  const AttnFloydCall& call = graph.call;
  float products[kBlocks];
  row_products<T>(grad_out, out, products);
  RowPairs<kBlocks> terms;
#pragma unroll
  for (int block = 0; block < kBlocks; ++block) terms.set(block, {0, products[block]});
  terms.for_own_rows([&](int k, float2& pair) {
    if (!graph.has_row() || k >= graph.columns) return;
    pair.x = call.lse[graph.statistics() + k];
    if (call.grad_lse) pair.y -= call.grad_lse[graph.statistics() + k];
    // An empty row's weights stay 0, whatever gradient its LSE gets.
    if (pair.x == -CUDART_INF_F) pair = {};
  });
  return terms;
}

// How a cell holds the weights' gradients. Where one pivot has all the weight, its gradient and the
// mean cancel, so the mean is subtracted before the rounding to 16 bits. In fp16 it is clamped and
// the difference halved, so that whatever fitted before still fits.
template <class T>
struct Centring {
  static constexpr bool kNarrow = std::is_same_v<T, half>;
  static constexpr float kUnit = kNarrow ? 2 : 1, kLargestHalf = 65504;
  float keep_scale, mean, centre;

  __device__ __forceinline__ Centring(float mean, float keep_scale)
      : keep_scale(keep_scale), mean(mean), centre(mean * fast_inverse(keep_scale)) {
    if constexpr (kNarrow) centre = fminf(fmaxf(centre, -kLargestHalf), kLargestHalf);
  }

  __device__ __forceinline__ float held(float jk_term, float ij_term) const {
    return fmaf(jk_term + ij_term, 1 / kUnit, centre * (-1 / kUnit));
  }

  // From what is held to a kept weight's gradient, less the mean.
  __device__ __forceinline__ float less_mean(float held) const {
    return fmaf(held, kUnit * keep_scale, fmaf(centre, keep_scale, -mean));
  }
};

template <class T, int kBlocks>
__device__ __forceinline__ void add_grad_weights(const BackwardExchange<kBlocks>& exchange,
                                                 const Products<kBlocks>& ij,
                                                 const RowPairs<kBlocks>& terms, float keep_scale) {
  constexpr int kFirst = BackwardExchange<kBlocks>::kGradWeights;
#pragma unroll
  for (int block = 0; block < kBlocks; ++block) {
    const Centring<T> centring(terms.get(block).y, keep_scale);
    auto grads = unpack<T>(exchange.cell(block).template load<kFirst, PackedRow<kBlocks>>());
#pragma unroll
    for (int n = 0; n < 2 * kBlocks; ++n) grads[n] = centring.held(grads[n], ij.row(block)[n]);
    exchange.cell(block).template store<kFirst>(pack<T>(grads));
  }
}

// From a cell's scores and its weights' gradients, to the weights and the scores' gradients.
template <class T, int kBlocks>
__device__ __forceinline__ void differentiate(const Graph& graph, Cell<kBlocks> cell, int block,
                                              float2 terms, uint32_t seen, const Dropout& dropout) {
  using Words = BackwardExchange<kBlocks>;
  const float lse = terms.x, mean = terms.y;
  const Centring<T> centring(mean, graph.call.keep_scale);
  auto grads = unpack<T>(cell.template load<Words::kGradWeights, PackedRow<kBlocks>>());
#pragma unroll
  for (float& grad : grads) grad = centring.less_mean(grad);
  uint32_t dropped = 0;
  if (dropout.active()) {
    dropout.draw<kBlocks>(block, [&](int n, bool kept) {
      grads[n] = kept ? grads[n] : -mean;
      dropped |= uint32_t(!kept) << n;
    });
  }
  auto weights = cell.template load<0, LaneRow<kBlocks>>();
  finish_scores<kBlocks>(graph, seen, block, weights,
                         [&](int n, float slope) { grads[n] *= slope; });
#pragma unroll
  for (int n = 0; n < 2 * kBlocks; ++n) {
    weights[n] = fast_exp2(at_most(weights[n] - lse, 0) * kLog2E);
    grads[n] *= weights[n];
  }
  if (dropout.active()) {
#pragma unroll
    for (int n = 0; n < 2 * kBlocks; ++n) weights[n] = dropped >> n & 1 ? 0 : weights[n];
  }
  cell.template store<Words::kWeights>(pack<T>(weights));
  cell.template store<Words::kGradScores>(pack<T>(grads));
}

// Each side makes three gradients in one loop. Written out, a large kernel would outgrow the
// instruction cache, and wait for its own code more than for its data.
enum Gradient { kOfQueries, kOfKeys, kOfValues };

// `weights` carries the scores' gradients from the first to the second.
template <class T, int kBlocks, class Read>
__device__ __forceinline__ void write_gradient(const AttnFloydCall& call, int gradient,
                                               Weights<kBlocks>& weights, Read read,
                                               Operand<kBlocks>& operand, Write how,
                                               const Slice& result) {
  using Words = BackwardExchange<kBlocks>;
  const bool of_values = gradient == kOfValues;
  if (gradient != kOfKeys) weights = read((of_values ? Words::kWeights : Words::kGradScores) / 4);
  if (gradient != kOfQueries) weights = weights.transpose();
  weighted_sums<T>(weights, operand, of_values ? call.keep_scale : call.scale, how, result);
}

template <class T, int kBlocks>
__device__ __forceinline__ void row_gradients(const Graph& graph,
                                              const BackwardExchange<kBlocks>& exchange,
                                              Operand<kBlocks> operand) {
  const AttnFloydCall& call = graph.call;
  Weights<kBlocks> weights;
  constexpr int kUnrolled = kGradientsUnrolled<kBlocks>;
#pragma unroll kUnrolled
  for (int gradient = kOfQueries; gradient <= kOfValues; ++gradient) {
    const Slice result =
        gradient == kOfQueries
            ? graph.to_row_of(call.grad_q, graph.columns, Use::kAgain)
            : graph.to_row_of(gradient == kOfKeys ? call.grad_k_ij : call.grad_v_ij, graph.pivots,
                              Use::kLast);
    write_gradient<T>(
        call, gradient, weights, [&](int group) { return exchange.row_weights(group); }, operand,
        Write::kSet, result);
    if (gradient == kOfValues) return;
    // The other warps need nothing more from this one, so the rest of its row fills the wait.
    if (gradient == kOfQueries) publish_and_arrive();
    const AttnPairTensor& next = gradient == kOfQueries ? call.q : call.grad_out;
    operand = Operand<kBlocks>(graph.row_of(next, graph.columns, Use::kAgain));
  }
}

template <class T, int kBlocks>
__device__ __forceinline__ void column_gradients(const Graph& graph,
                                                 const BackwardExchange<kBlocks>& exchange) {
  const AttnFloydCall& call = graph.call;
  Weights<kBlocks> weights;
  constexpr int kUnrolled = kGradientsUnrolled<kBlocks>;
#pragma unroll kUnrolled
  for (int gradient = kOfQueries; gradient <= kOfValues; ++gradient) {
    const bool of_queries = gradient == kOfQueries, of_keys = gradient == kOfKeys;
    const AttnPairTensor& from = of_queries ? call.k_jk : of_keys ? call.q : call.grad_out;
    const AttnPairTensor& to = of_queries ? call.grad_q : of_keys ? call.grad_k_jk : call.grad_v_jk;
    Operand<kBlocks> operand(
        graph.column_of(from, of_queries ? graph.pivots : graph.rows, Use::kLast));
    if (of_queries) await_others();
    write_gradient<T>(
        call, gradient, weights, [&](int group) { return exchange.column_weights(group); }, operand,
        of_queries ? Write::kAdd : Write::kSet,
        graph.to_column_of(to, of_queries ? graph.rows : graph.pivots));
  }
}

template <class T, int kBlocks>
__global__ void __launch_bounds__(32 * kBackwardWarps<kBlocks>, 1)
    small_graph_backward(const __grid_constant__ AttnFloydCall call) {
  using Words = BackwardExchange<kBlocks>;
  using Loaded = Operand<kBlocks>;
  constexpr Use kAgain = Use::kAgain, kLast = Use::kLast;
  const Graph graph(call);
  const int I = graph.rows, K = graph.columns, J = graph.pivots;
  if (call.lengths.data) clear_gradient_padding(graph);
  if (!graph.has_row() && !graph.has_column()) return;
  const Words exchange(graph);

  // As the column k: the jk terms of the scores and of the weights' gradients. k_jk is needed again
  // too late for L2 to keep it.
  const auto jk = inner_products<T>(Loaded(graph.column_of(call.q, I, kAgain)),
                                    Loaded(graph.column_of(call.k_jk, J, kLast)));
  const Loaded v_jk(graph.column_of(call.v_jk, J, kLast));
  await_others();
#pragma unroll
  for (int block = 0; block < kBlocks; ++block) exchange.template send<0>(block, jk.row(block));
  const auto grads_jk = inner_products<T>(Loaded(graph.column_of(call.grad_out, I, kAgain)), v_jk);
  const Loaded k_ij(graph.row_of(call.k_ij, J, kAgain));
#pragma unroll
  for (int block = 0; block < kBlocks; ++block) {
    exchange.template send<Words::kGradWeights>(block, pack<T>(grads_jk.row(block)));
  }

  // As the row i: the other terms, the softmax's derivative, and the ij gradients.
  const auto ij = inner_products<T>(Loaded(graph.row_of(call.q, K, kAgain)), k_ij);
  exchange.receive();
  exchange.add_scores(ij);
  const Loaded out(graph.row_of(call.out, K, kLast));
  const Loaded grad_out(graph.row_of(call.grad_out, K, kAgain));
  const auto terms = lse_and_mean<T>(graph, grad_out, out);
  const auto grads_ij = inner_products<T>(grad_out, Loaded(graph.row_of(call.v_ij, J, kLast)));
  add_grad_weights<T>(exchange, grads_ij, terms, call.keep_scale);
  Visibility<kBlocks> visibility(graph);
  const Dropout dropout(graph);
  Loaded keys(graph.row_of(call.k_ij, J, kLast));
#pragma unroll 1
  for (int block = 0; block * kBlock < K; ++block) {
    differentiate<T>(graph, exchange.cell(block), block, terms.get(block), visibility.next(),
                     dropout);
  }
  row_gradients<T>(graph, exchange, keys);

  // As the column k again: the jk gradients.
  column_gradients<T>(graph, exchange);
  leave_together();
}

void backward(const AttnFloydCall& call) {
  with_format(call, [&](auto element, auto blocks) {
    constexpr int kBlocks = decltype(blocks)::value;
    launch_clusters(small_graph_backward<decltype(element), kBlocks>,
                    BackwardExchange<kBlocks>::kNodeBytes, most_backward_blocks(call.head_size),
                    call);
  });
}

}  // namespace attn::floyd
