#include "backward/kernel.cuh"
#include "dispatch.cuh"

namespace attn {

void backward(const AttnCall& call) {
  const Workspace workspace(call);
  with_schedule<Side::kKeys>(call, workspace, [&](const auto& schedule) {
    with_format(call, [&](auto format) {
      using Format = decltype(format);
      run_backward<typename Format::Element, Format::kHeadSize>(call, schedule, workspace);
    });
  });
}

}  // namespace attn
