// Into how many parts the backward splits the query heads of a key head. Each part is an item of
// its own, and a last pass adds up their gradients of keys and values.
#pragma once

#include <math.h>

#include "schedule/video.h"

namespace attn {

// A further part loads the keys again, and writes gradients that must be read back.
constexpr double kPartCostInSteps = 2.5;
// A mask lies on the device, so its density is a guess.
constexpr double kUsualDensity = 1. / 16;
// The half of L2 that is near a multiprocessor.
constexpr double kCachedBytes = 24 << 20;

// How many steps a long item takes for one query head.
inline double steps_of_long_item(const AttnCall& call) {
  const double units = count_units(call.queries);
  if (call.op == ATTN_BLOCK_SPARSE) return units * kUsualDensity;
  const Video video(call);
  if (video.text_tokens) return units;
  const Windows windows(call);
  double tokens = 0;
  for (int head = 0; head < call.heads; ++head) {
    tokens += smaller(windows.of(head) * video.tile, video.canvas).volume();
  }
  return tokens / call.heads / kUnitTokens;
}

// Items drift apart, each through its own heads. Under a fine mask they visit queries all over, and
// wait for memory unless L2 holds q, grad_out and the sums of all those heads.
inline bool outgrows_cache(const AttnCall& call, int heads) {
  const bool fine = call.op == ATTN_BLOCK_SPARSE && call.block_sparse.block_size <= call.head_size;
  return fine && 8. * heads * call.queries * call.head_size > kCachedBytes;
}

inline int count_group_parts(const AttnCall& call) {
  const int group = call.heads / call.kv_heads;
  if (group == 1) return 1;
  // The parts take at most twice the memory of the sums of grad_q.
  const double most = fmin(group, 2. * group * call.queries / call.keys);
  const double steps = steps_of_long_item(call);
  const double waves = double(call.batch) * call.kv_heads * count_pairs(count_units(call.keys)) /
                       call.multiprocessors;
  // The card runs empty for about the length of an item at the end.
  auto lost_steps = [&](int parts) {
    return steps * group / parts + kPartCostInSteps * waves * parts;
  };
  int best = 1;
  for (int parts = 2; parts <= most; ++parts) {
    if (group % parts) continue;
    if (outgrows_cache(call, group / best) || lost_steps(parts) < lost_steps(best)) best = parts;
  }
  return best;
}

}  // namespace attn
