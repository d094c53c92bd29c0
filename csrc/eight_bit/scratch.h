// How the scratch memory of a call in 8 bits is divided.
#pragma once

#include "eight_bit/format.h"
#include "schedule/padded_layout.h"
#include "schedule/schedule_workspace.h"

namespace attn::eight_bit {

constexpr int kSummaryUnits = 16;

// One channel of some keys and values.
struct Summary {
  float key_sum, keys, value_sum, value_size_sum, values, least_value, greatest_value;
};

class Scratch : public ScheduleWorkspace<PaddedLayout> {
 public:
  Quantized quantized;
  int parts;           // Of a plane, each of kSummaryUnits units.
  Summary* summaries;  // [planes, parts, D]

  explicit Scratch(const AttnCall& call)
      : ScheduleWorkspace(call),
        quantized{Planes(call), is_ragged_video(call) ? PaddedLayout(call, Video(call)).units()
                                                      : count_units(call.keys)},
        parts(ceil_div(quantized.units, kSummaryUnits)) {
    const int64_t planes = quantized.planes.count();
    quantized.unwanted = &counters->too_sparse;
    summaries = take<Summary>(planes * parts * kHeadSize);
    quantized.channels = take<Channels>(planes);
    quantized.keys = take<KeyHalf>(quantized.halves());
    quantized.key_scales = take<KeyScales>(quantized.halves());
    quantized.values = take<ValueHalf>(quantized.halves());
  }
};

}  // namespace attn::eight_bit
