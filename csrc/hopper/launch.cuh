// Host-side launching. Errors are thrown here, and become messages at the C interface.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "api.h"

namespace attn {

constexpr size_t kMaxSharedBytes = 227 * 1024;

inline void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  throw std::runtime_error(std::string(action) + " failed: " + cudaGetErrorString(status));
}

inline cudaStream_t stream_of(const AttnCall& call) {
  return static_cast<cudaStream_t>(call.stream);
}

template <class Params>
void launch(void (*kernel)(Params), dim3 blocks, int threads, int shared_bytes,
            const AttnCall& call, const Params& params) {
  if (shared_bytes) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes),
          "reserving shared memory");
  }
  void* arguments[] = {const_cast<Params*>(&params)};
  check(cudaLaunchKernel(kernel, blocks, threads, arguments, shared_bytes, stream_of(call)),
        "launching a kernel");
}

}  // namespace attn
