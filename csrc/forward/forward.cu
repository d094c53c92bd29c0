#include "dispatch.cuh"
#include "forward/kernel.cuh"

namespace attn {

void forward(const AttnCall& call) {
  const Workspace workspace(call);
  with_schedule<Side::kQueries>(call, workspace, [&](const auto& schedule) {
    with_format(call, [&](auto format) {
      using Format = decltype(format);
      run_forward<typename Format::Element, Format::kHeadSize>(call, schedule, workspace);
    });
  });
}

void forward_if_too_sparse(const AttnCall& call) {
  const Workspace workspace(call);
  const BlockSparseSchedule<Side::kQueries> schedule(call, workspace.lists);
  with_format(call, [&](auto format) {
    using Format = decltype(format);
    run_forward<typename Format::Element, Format::kHeadSize>(call, schedule, workspace,
                                                             &workspace.counters->too_sparse);
  });
}

}  // namespace attn
