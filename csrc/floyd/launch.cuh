// From a call's sizes to a kernel and the shape of its clusters.
#pragma once

#include <algorithm>

#include "floyd/fragments.cuh"
#include "floyd/tuning.h"
#include "hopper/launch.cuh"

namespace attn::floyd {

constexpr int kMostBlocks = 8;

// Calls `run(element, blocks)` with the fewest blocks of 8 nodes that hold every axis.
template <int kBlocks = 2, class Run>
void with_format(const AttnFloydCall& call, Run run) {
  if constexpr (kBlocks > kMostBlocks) {
    throw std::invalid_argument("the graph has more than 64 nodes");
  } else if (std::max({call.rows, call.columns, call.pivots}) > kBlocks * kBlock) {
    with_format<kBlocks + 1>(call, run);
  } else if (call.dtype == ATTN_FLOAT16) {
    run(half{}, std::integral_constant<int, kBlocks>{});
  } else if (call.dtype == ATTN_BFLOAT16) {
    run(nv_bfloat16{}, std::integral_constant<int, kBlocks>{});
  } else {
    throw std::invalid_argument("the dtype is neither float16 nor bfloat16");
  }
}

// One cluster for each head of each graph, with a warp for each node. A multiprocessor gets at most
// `most_blocks` thread blocks: each asks for too much shared memory to let one more in.
inline void launch_clusters(void (*kernel)(AttnFloydCall), int node_bytes, int most_blocks,
                            const AttnFloydCall& call) {
  const size_t crowding = most_blocks == kAnyNumber ? 0 : kMaxSharedBytes / (most_blocks + 1);
  const size_t shared_bytes = std::max(size_t(kBlockWarps) * node_bytes, crowding);
  // st.async needs two blocks, even if the second leaves at once.
  const unsigned cluster = std::max((std::max(call.rows, call.columns) - 1) / kBlockWarps + 1, 2);

  cudaLaunchAttribute attributes[2] = {{cudaLaunchAttributeClusterDimension},
                                       {cudaLaunchAttributeClusterSchedulingPolicyPreference}};
  attributes[0].val.clusterDim = {1, cluster, 1};
  attributes[1].val.clusterSchedulingPolicyPreference = cudaClusterSchedulingPolicyLoadBalancing;
  const cudaLaunchConfig_t config{dim3(call.batch * call.heads, cluster),
                                  dim3(32 * kBlockWarps),
                                  shared_bytes,
                                  static_cast<cudaStream_t>(call.stream),
                                  attributes,
                                  2};
  // The limit is the same for every call, so that threads cannot lower it under each other.
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kMaxSharedBytes),
        "reserving shared memory");
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1),
        "allowing large clusters");
  check(cudaLaunchKernelEx(&config, kernel, call), "launching a kernel");
}

}  // namespace attn::floyd
