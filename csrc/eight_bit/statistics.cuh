// Finds each channel's means and the values' scale. The order of the sums is fixed.
#pragma once

#include "eight_bit/scratch.h"
#include "eight_bit/source.cuh"
#include "hopper/launch.cuh"

namespace attn::eight_bit {

constexpr int kSummaryWarps = 8, kMergeThreads = 1024;
// Any vector near the keys' mean serves, so from this size on a few rows of each half unit do.
constexpr int kUnitsToSample = 64, kSampledReads = 2;
// A part with fewer valid keys is read whole, so that no sample counts for less than 64 keys.
constexpr int kKeysToSample = 512;
static_assert(2 * kSummaryUnits == 32, "a lane counts the valid keys of each half unit");

__device__ __forceinline__ Summary empty_summary() { return {0, 0, 0, 0, 0, INFINITY, -INFINITY}; }

__device__ __forceinline__ Summary merged(const Summary& a, const Summary& b) {
  return {a.key_sum + b.key_sum,
          a.keys + b.keys,
          a.value_sum + b.value_sum,
          a.value_size_sum + b.value_size_sum,
          a.values + b.values,
          fminf(a.least_value, b.least_value),
          fmaxf(a.greatest_value, b.greatest_value)};
}

struct Summaries {
  Quantized quantized;
  int parts;
  Summary* all;
};

template <class Schedule>
struct SummaryParams {
  Source<Schedule> source;
  Summaries summaries;
};

// A lane's summary of the pieces that it reads.
template <class T>
class PieceSummary {
 public:
  static constexpr int kChannels = Piece<T>::kChannels;

  __device__ PieceSummary() {
#pragma unroll
    for (int i = 0; i < kChannels / 2; ++i) least_[i] = greatest_[i] = Pair<T>{T(NAN), T(NAN)};
  }

  // `stands_for` is a number of keys: 0 for padding, and more than 1 in a sample.
  __device__ void add_key(const Piece<T>& key, float stands_for) {
    keys_ += stands_for;
#pragma unroll
    for (int i = 0; i < kChannels; ++i) key_sums_[i] += stands_for * key[i];
  }

  __device__ void add_value(Piece<T> value, bool valid) {
    if (!valid) return;
    value.turn_infinities_to_nan();
    values_ += 1;
#pragma unroll
    for (int i = 0; i < kChannels; ++i)
      value_sums_[i] += value[i], size_sums_[i] += fabsf(value[i]);
#pragma unroll
    for (int i = 0; i < kChannels / 2; ++i) {
      const auto pair = reinterpret_cast<const Pair<T>&>(value.pairs[i]);
      least_[i] = __hmin2(least_[i], pair), greatest_[i] = __hmax2(greatest_[i], pair);
    }
  }

  __device__ Summary of(int i) const {
    auto pick = [&](const Pair<T>& pair) { return float(i % 2 ? pair.y : pair.x); };
    return {key_sums_[i],          keys_,   value_sums_[i],
            size_sums_[i],         values_, pick(least_[i / 2]),
            pick(greatest_[i / 2])};
  }

 private:
  float key_sums_[kChannels] = {}, value_sums_[kChannels] = {}, size_sums_[kChannels] = {};
  float keys_ = 0, values_ = 0;
  Pair<T> least_[kChannels / 2], greatest_[kChannels / 2];  // Minima and maxima pass over NaN.
};

template <class T, class Schedule>
__global__ void __launch_bounds__(32 * kSummaryWarps, 2)
    summarize_kernel(const __grid_constant__ SummaryParams<Schedule> params) {
  using Reader = HalfReader<T>;
  const auto& [source, summaries] = params;
  const auto& quantized = summaries.quantized;
  if (*quantized.unwanted) return;
  const int plane = blockIdx.x / summaries.parts, warp = uniform(threadIdx.x / 32);
  const int first = blockIdx.x % summaries.parts * 2 * kSummaryUnits;
  const int end = smaller(first + 2 * kSummaryUnits, 2 * quantized.units);

  const int counted = first + lane_index();
  const int valid_keys = __reduce_add_sync(
      ~0u,
      counted < end ? Reader::valid_rows(source.schedule, quantized.planes, plane, counted) : 0);
  const bool samples = quantized.units >= kUnitsToSample && valid_keys >= kKeysToSample;

  PieceSummary<T> mine;
  for (int half_unit = first + warp; half_unit < end; half_unit += kSummaryWarps) {
    const Reader reader(source.schedule, quantized.planes, plane, half_unit);
    // Not `reader.pad == 32`: ptxas 13.0 folds that into the clamp, and gets it wrong.
    if (reader.unit.pad() >= (half_unit % 2 + 1) * kHalfUnitTokens) continue;
    auto row = [](int read) { return read * Reader::kRowsAtOnce + Reader::row_in_read(); };
    Piece<T> values[Reader::kReads];
#pragma unroll
    for (int i = 0; i < Reader::kReads; ++i) values[i] = reader.read(source.v, row(i));
    if (samples) {
      const int valid = kHalfUnitTokens - reader.pad;
#pragma unroll
      for (int i = 0; i < kSampledReads; ++i) {
        const int read = (half_unit / 2 * 7 + i * Reader::kReads / kSampledReads) % Reader::kReads;
        mine.add_key(reader.read(source.k, reader.pad + row(read) * valid / kHalfUnitTokens),
                     float(valid) / (kSampledReads * Reader::kRowsAtOnce));
      }
    } else {
#pragma unroll 4
      for (int i = 0; i < Reader::kReads; ++i) {
        mine.add_key(reader.read(source.k, row(i)), row(i) >= reader.pad);
      }
    }
#pragma unroll
    for (int i = 0; i < Reader::kReads; ++i) mine.add_value(values[i], row(i) >= reader.pad);
  }

  static_assert(Reader::kRowsAtOnce == 2, "the two rows of a read take turns");
  __shared__ Summary found[mine.kChannels][kSummaryWarps][Reader::kRowLanes];
#pragma unroll
  for (int i = 0; i < mine.kChannels; ++i) {
    Summary& shared = found[i][warp][threadIdx.x % Reader::kRowLanes];
    if (Reader::row_in_read() == 0) shared = mine.of(i);
    __syncwarp();
    if (Reader::row_in_read() == 1) shared = merged(shared, mine.of(i));
  }
  __syncthreads();
  if (threadIdx.x >= kHeadSize) return;
  const int i = threadIdx.x / Reader::kRowLanes, lane = threadIdx.x % Reader::kRowLanes;
  Summary summary = empty_summary();
#pragma unroll 4
  for (int from = 0; from < kSummaryWarps; ++from) summary = merged(summary, found[i][from][lane]);
  summaries.all[int64_t(blockIdx.x) * kHeadSize + lane * mine.kChannels + i] = summary;
}

// A channel that has no finite mean is not centred, so that a NaN reaches only those who see it.
__device__ __forceinline__ float finite_mean(float sum, float count) {
  const float mean = sum / count;
  return isfinite(mean) ? mean : 0.f;
}

// 16-bit values lie on a grid, whose rounding errors cancel between the signs unless it is shifted.
// So a mean near 0 stays in: the outputs are then so small that this bias would show.
__device__ __forceinline__ float value_centre(const Summary& summary) {
  const float mean = finite_mean(summary.value_sum, summary.values);
  return fabsf(mean) < summary.value_size_sum / summary.values / 48 ? 0.f : mean;
}

__global__ void __launch_bounds__(kMergeThreads)
    merge_kernel(const __grid_constant__ Summaries summaries) {
  if (*summaries.quantized.unwanted) return;
  constexpr int kShares = kMergeThreads / kHeadSize;
  const int plane = blockIdx.x, channel = threadIdx.x % kHeadSize, share = threadIdx.x / kHeadSize;
  const Summary* parts = summaries.all + int64_t(plane) * summaries.parts * kHeadSize + channel;
  Summary summary = empty_summary();
#pragma unroll 4
  for (int part = share; part < summaries.parts; part += kShares) {
    summary = merged(summary, parts[part * kHeadSize]);
  }
  __shared__ Summary found[kShares][kHeadSize];
  found[share][channel] = summary;
  __syncthreads();
  if (share > 0) return;
  for (int other = 1; other < kShares; ++other) summary = merged(summary, found[other][channel]);

  Channels& channels = summaries.quantized.channels[plane];
  const float mean = value_centre(summary);
  const float range = fmaxf(summary.greatest_value - mean, mean - summary.least_value);
  channels.key_mean[channel] = finite_mean(summary.key_sum, summary.keys);
  channels.value_mean[channel] = mean;
  channels.value_scale[channel] = fmaxf(range, kLeastRange) / kLargestE4m3;
}

template <class T, class Schedule>
void find_statistics(const AttnCall& call, const Source<Schedule>& source, const Scratch& scratch) {
  const Summaries summaries{scratch.quantized, scratch.parts, scratch.summaries};
  const int planes = scratch.quantized.planes.count();
  launch(summarize_kernel<T, Schedule>, planes * scratch.parts, 32 * kSummaryWarps, 0, call,
         SummaryParams<Schedule>{source, summaries});
  launch(merge_kernel, planes, kMergeThreads, 0, call, summaries);
}

}  // namespace attn::eight_bit
