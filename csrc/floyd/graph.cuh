// What one warp works on. A cluster takes one head of one graph, and its warp n takes node n: first
// as the column k, then as the row i, then as k again.
#pragma once

#include "api.h"
#include "floyd/slices.cuh"

namespace attn::floyd {

struct Graph {
  const AttnFloydCall& call;
  int batch, head, node;
  int rows, columns, pivots;  // I, K and J, less their padding.

  __device__ __forceinline__ explicit Graph(const AttnFloydCall& call) : call(call) {
    const unsigned plane = blockIdx.x;
    batch = plane / unsigned(call.heads);
    head = plane - batch * call.heads;
    // The shuffle tells the compiler that the whole warp has one node.
    node = __shfl_sync(~0u, (blockIdx.y * blockDim.x + threadIdx.x) / 32, 0);
    const int nodes = min(max(length(), int64_t(0)), int64_t(INT32_MAX));
    rows = min(nodes, call.rows);
    columns = min(nodes, call.columns);
    pivots = min(nodes, call.pivots);
  }

  __device__ __forceinline__ bool has_row() const { return node < rows; }
  __device__ __forceinline__ bool has_column() const { return node < columns; }

  // Where I and K differ, a warp may lack a row or a column. It then works on the last one, and
  // writes nothing. With no branch between the phases, each can start the next one's loads.
  __device__ __forceinline__ int row() const { return min(node, rows - 1); }
  __device__ __forceinline__ int column() const { return min(node, columns - 1); }

  // A tensor at the warp's i. The slice's rows are its second node axis, `count` long.
  __device__ __forceinline__ Slice row_of(const AttnPairTensor& tensor, int count, Use use) const {
    return slice(tensor, 2, row(), count, use);
  }
  __device__ __forceinline__ Slice to_row_of(const AttnPairTensor& tensor, int count,
                                             Use use) const {
    return slice(tensor, 2, node, has_row() ? count : 0, use);
  }

  // The same at the warp's k, along the first node axis.
  __device__ __forceinline__ Slice column_of(const AttnPairTensor& tensor, int count,
                                             Use use) const {
    return slice(tensor, 3, column(), count, use);
  }
  __device__ __forceinline__ Slice to_column_of(const AttnPairTensor& tensor, int count) const {
    return slice(tensor, 3, node, has_column() ? count : 0, Use::kLast);
  }

  // Where the row's K statistics start, in a tensor like the LSE.
  __device__ __forceinline__ int64_t statistics() const {
    return (int64_t(blockIdx.x) * call.rows + node) * call.columns;
  }

 private:
  __device__ __forceinline__ int64_t length() const {
    const AttnLengths& lengths = call.lengths;
    if (!lengths.data) return INT32_MAX;
    const int64_t index = batch * lengths.batch_stride;
    return lengths.element_bytes == 4 ? static_cast<const int32_t*>(lengths.data)[index]
                                      : static_cast<const int64_t*>(lengths.data)[index];
  }

  __device__ __forceinline__ Slice slice(const AttnPairTensor& tensor, int axis, uint32_t index,
                                         int count, Use use) const {
    const int64_t* strides = tensor.strides;
    const uint64_t plane =
        uint32_t(batch) * uint64_t(strides[0]) + uint32_t(head) * uint64_t(strides[1]);
    char* const start = static_cast<char*>(tensor.data) + plane * kElementBytes;
    return {advanced(start, index, uint32_t(strides[axis]) * kElementBytes),
            uint32_t(strides[5 - axis]) * kElementBytes, count, call.head_size, use};
  }
};

}  // namespace attn::floyd
