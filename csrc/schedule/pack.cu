// Copies the visited tensors into packed order.

#include "hopper/launch.cuh"
#include "hopper/store.cuh"
#include "schedule/video_passes.h"

namespace attn {

constexpr int kPackThreads = 128;

struct PackParams {
  VisitedTensor tensors[2];
  PackedLayout layout;
};

// A block moves one unit of one head. Heads vary fastest: in a model's tensors, a token's heads lie
// side by side.
template <int kHeadSize>
__global__ void __launch_bounds__(kPackThreads)
    pack_kernel(const __grid_constant__ PackParams params) {
  constexpr int kRowThreads = kHeadSize / 8, kRowsAtOnce = kPackThreads / kRowThreads;
  constexpr int kRounds = kUnitTokens / kRowsAtOnce;
  const PackedLayout& layout = params.layout;
  const VisitedTensor& tensor = params.tensors[blockIdx.y];
  const Extent at = Extent{tensor.batch, layout.units(), tensor.heads}.unflatten(blockIdx.x);
  const int batch = at.t, first = at.h * kUnitTokens, head = at.w;
  if (batch >= tensor.batch) return;

  __shared__ int tokens[kUnitTokens];
  if (threadIdx.x < kUnitTokens) {
    tokens[threadIdx.x] = layout.token_at(smaller(first + threadIdx.x, layout.tokens - 1));
  }
  __syncthreads();

  const int row = threadIdx.x / kRowThreads, column = threadIdx.x % kRowThreads * 8;
  auto part = [&](const AttnTensor& of, int token) {
    return reinterpret_cast<uint4*>(row_of<uint16_t>(of, batch, head, token) + column);
  };
  uint4 values[kRounds];
#pragma unroll
  for (int i = 0; i < kRounds; ++i) {
    values[i] = __ldcs(part(tensor.source, tokens[row + i * kRowsAtOnce]));
  }
#pragma unroll
  for (int i = 0; i < kRounds; ++i) {
    const int place = first + row + i * kRowsAtOnce;
    if (place < layout.tokens) *part(tensor.streamed, place) = values[i];
  }
}

void pack(const AttnCall& call, const Workspace& workspace, const PackedLayout& layout) {
  const VisitedTensor(&tensors)[2] = workspace.visited;
  const int planes = larger(tensors[0].copied_planes(), tensors[1].copied_planes());
  if (planes == 0) return;
  launch(call.head_size == 64 ? pack_kernel<64> : pack_kernel<128>,
         dim3(planes * layout.units(), 2), kPackThreads, 0, call,
         PackParams{{tensors[0], tensors[1]}, layout});
}

}  // namespace attn
