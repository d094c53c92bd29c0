#include "dispatch.cuh"
#include "eight_bit/density.cuh"
#include "eight_bit/kernel.cuh"
#include "eight_bit/quantize.cuh"
#include "eight_bit/statistics.cuh"

namespace attn::eight_bit {

int64_t workspace_bytes(const AttnCall& call) { return Scratch(call).bytes; }

void forward(const AttnCall& call) {
  if (call.head_size != kHeadSize) throw std::invalid_argument("the head size is not 128");
  const Scratch scratch(call);
  with_schedule<Side::kQueries>(call, scratch, [&](const auto& schedule) {
    using Schedule = std::decay_t<decltype(schedule)>;
    if constexpr (std::is_same_v<Schedule, BlockSparseSchedule<Side::kQueries>>) {
      if (call.block_sparse.fewest_visits_for_8_bits > 0) {
        judge_density(call, schedule, scratch.counters);
        forward_if_too_sparse(call);
      }
    }
    const Source<Schedule> source{call.k, call.v, schedule};
    with_format(call, [&](auto format) {
      using T = typename decltype(format)::Element;
      find_statistics<T>(call, source, scratch);
      quantize<T>(call, source, scratch.quantized);
      attend<T>(call, schedule, scratch);
    });
  });
}

}  // namespace attn::eight_bit
