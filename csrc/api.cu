#include "api.h"

#include "directions.h"
#include "hopper/launch.cuh"
#include "workspace.h"

namespace {

// No exception crosses the C interface.
template <class Action>
const char* error_of(Action action) {
  thread_local std::string message;
  try {
    action();
    return nullptr;
  } catch (const std::exception& error) {
    message = error.what();
    return message.c_str();
  }
}

template <class Call>
const char* run(const Call& call, void (*forward)(const Call&), void (*backward)(const Call&)) {
  return error_of([&] {
    // Autograd's threads may have no context yet, and tensor maps need one.
    attn::check(cudaSetDevice(call.device), "selecting the device");
    (call.direction == ATTN_FORWARD ? forward : backward)(call);
  });
}

}  // namespace

int32_t attn_sm90_abi_version() { return ATTN_SM90_ABI_VERSION; }

int64_t attn_sm90_workspace_bytes(const AttnCall* call) { return attn::Workspace(*call).bytes; }

int64_t attn_sm90_workspace_bytes_8bit(const AttnCall* call) {
  return attn::eight_bit::workspace_bytes(*call);
}

const char* attn_sm90_probe() {
  return error_of([] {
    int driver = 0;
    attn::check(cudaDriverGetVersion(&driver), "asking for the driver's version");
    if (driver == 0) throw std::runtime_error("there is no NVIDIA driver");
    if (driver / 1000 < CUDART_VERSION / 1000) {
      throw std::runtime_error("it was built with CUDA " + std::to_string(CUDART_VERSION / 1000) +
                               ", and the driver stops at CUDA " + std::to_string(driver / 1000));
    }
  });
}

const char* attn_sm90_run(const AttnCall* call) {
  return run(*call, attn::forward, attn::backward);
}

const char* attn_sm90_run_8bit(const AttnCall* call) {
  return run<AttnCall>(*call, attn::eight_bit::forward, [](const AttnCall&) {
    throw std::invalid_argument("there is no backward in 8 bits");
  });
}

const char* attn_sm90_run_floyd(const AttnFloydCall* call) {
  return run(*call, attn::floyd::forward, attn::floyd::backward);
}
