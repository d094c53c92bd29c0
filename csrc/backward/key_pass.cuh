// Where a group is split, the light pass that adds up its parts' gradients of keys and values.
#pragma once

#include "hopper/launch.cuh"
#include "hopper/store.cuh"
#include "workspace.h"

namespace attn {

constexpr int kKeyPassThreads = 256;

struct KeyPassParams {
  AttnTensor parts[2], sums[2];
  int count, kv_heads, keys, blocks_in_head;
};

// A thread takes eight columns of one key, or where blockIdx.y is 1, of one value.
template <class T, int kHeadSize>
__global__ void __launch_bounds__(kKeyPassThreads)
    add_parts_kernel(const __grid_constant__ KeyPassParams params) {
  constexpr int kRowThreads = kHeadSize / 8;
  const int plane = blockIdx.x / params.blocks_in_head;
  const int batch = plane / params.kv_heads, head = plane % params.kv_heads;
  const int token = blockIdx.x % params.blocks_in_head * (kKeyPassThreads / kRowThreads) +
                    threadIdx.x / kRowThreads;
  if (token >= params.keys) return;
  const int column = threadIdx.x % kRowThreads * 8;
  const AttnTensor& parts = params.parts[blockIdx.y];
  const T* source = row_of<T>(parts, batch, head * params.count, token) + column;

  float sums[8] = {};
#pragma unroll 4
  for (int part = 0; part < params.count; ++part, source += parts.head_stride) {
    const uint4 bits = *reinterpret_cast<const uint4*>(source);
#pragma unroll
    for (int i = 0; i < 8; ++i) sums[i] += float(reinterpret_cast<const T*>(&bits)[i]);
  }
  *reinterpret_cast<uint4*>(row_of<T>(params.sums[blockIdx.y], batch, head, token) + column) = {
      pack<T>(sums[0], sums[1]), pack<T>(sums[2], sums[3]), pack<T>(sums[4], sums[5]),
      pack<T>(sums[6], sums[7])};
}

template <class T, int kHeadSize>
void add_parts(const AttnCall& call, const Workspace& workspace) {
  if (workspace.group_parts == 1) return;
  const int blocks_in_head = ceil_div(call.keys, kKeyPassThreads / (kHeadSize / 8));
  const KeyPassParams params{{workspace.grad_k, workspace.grad_v},
                             {call.grad_k, call.grad_v},
                             workspace.group_parts,
                             call.kv_heads,
                             call.keys,
                             blocks_in_head};
  launch(add_parts_kernel<T, kHeadSize>, dim3(call.batch * call.kv_heads * blocks_in_head, 2),
         kKeyPassThreads, 0, call, params);
}

}  // namespace attn
