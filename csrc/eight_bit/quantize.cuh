// Writes the keys and the values in 8 bits.
#pragma once

#include "eight_bit/source.cuh"
#include "hopper/launch.cuh"

namespace attn::eight_bit {

constexpr int kQuantizeWarps = 4;

template <class Schedule>
struct QuantizeParams {
  Source<Schedule> source;
  Quantized quantized;
};

template <int kCount>
__device__ __forceinline__ void read_channels(float (&target)[kCount], const float* source) {
#pragma unroll
  for (int i = 0; i < kCount; i += 4) {
    const float4 four = __ldg(reinterpret_cast<const float4*>(source + i));
    target[i] = four.x, target[i + 1] = four.y, target[i + 2] = four.z, target[i + 3] = four.w;
  }
}

template <class T>
__device__ __forceinline__ void quantize_keys(const HalfReader<T>& reader, const AttnTensor& k,
                                              const Channels& channels, KeyHalf& target,
                                              KeyScales& scales) {
  using Reader = HalfReader<T>;
  constexpr int kChannels = Piece<T>::kChannels, kReads = kGroupKeys / Reader::kRowsAtOnce;
  auto row = [](int group, int read) {
    return key_in_group(group, read * Reader::kRowsAtOnce + Reader::row_in_read());
  };
  Piece<T> pieces[kKeyGroups][kReads];
#pragma unroll
  for (int i = 0; i < kKeyGroups * kReads; ++i) {
    pieces[i / kReads][i % kReads] = reader.read(k, row(i / kReads, i % kReads));
  }
  float mean[kChannels];
  read_channels(mean, channels.key_mean + Reader::channel());

#pragma unroll
  for (int group = 0; group < kKeyGroups; ++group) {
    float centred[kReads][kChannels], range = kLeastRange;
#pragma unroll
    for (int read = 0; read < kReads; ++read) {
      const float valid = row(group, read) >= reader.pad;
#pragma unroll
      for (int i = 0; i < kChannels; ++i) {
        centred[read][i] = fmaf(-valid, mean[i], pieces[group][read][i]);
        range = at_least(fabsf(centred[read][i]), range);
      }
    }
    // Positive floats are ordered as their bits are, with NaN on top.
    range = __uint_as_float(__reduce_max_sync(~0u, __float_as_uint(range)));
    if (lane_index() == 0) scales.of_group[group] = isfinite(range) ? range / kLargestInt8 : NAN;
    const float factor = kLargestInt8 / range;
#pragma unroll
    for (int read = 0; read < kReads; ++read) {
      *reinterpret_cast<uint2*>(target.bytes +
                                target.offset(row(group, read), Reader::channel())) = {
          pack_int8(centred[read], factor), pack_int8(centred[read] + 4, factor)};
    }
  }
}

// A lane reads the values at neighbouring places, and so transposes them in its registers.
template <class T>
__device__ __forceinline__ void quantize_values(const HalfReader<T>& reader, const AttnTensor& v,
                                                const Channels& channels, ValueHalf& target) {
  using Reader = HalfReader<T>;
  constexpr int kChannels = Piece<T>::kChannels, kPlaces = Reader::kReads;
  const int first_place = Reader::row_in_read() * kPlaces;
  Piece<T> pieces[kPlaces];
#pragma unroll
  for (int i = 0; i < kPlaces; ++i) pieces[i] = reader.read(v, key_at_place(first_place + i));
#pragma unroll
  for (Piece<T>& piece : pieces) piece.turn_infinities_to_nan();
  float mean[kChannels], scale[kChannels];
  read_channels(mean, channels.value_mean + Reader::channel());
  read_channels(scale, channels.value_scale + Reader::channel());

  // Padding becomes some finite number, which meets a weight of zero.
  struct alignas(kPlaces) Places {
    uint32_t words[kPlaces / 4];
  };
#pragma unroll
  for (int channel = 0; channel < kChannels; ++channel) {
    const float factor = __frcp_rn(scale[channel]);
    auto scaled = [&](int i) { return (pieces[i][channel] - mean[channel]) * factor; };
    Places places;
#pragma unroll
    for (int i = 0; i < kPlaces; i += 4) {
      places.words[i / 4] = pack_e4m3(scaled(i), scaled(i + 1), scaled(i + 2), scaled(i + 3));
    }
    *reinterpret_cast<Places*>(target.bytes +
                               target.offset(first_place, Reader::channel() + channel)) = places;
  }
}

template <class Half>
__device__ __forceinline__ void clear_blank(Half* halves) {
  for (int i = threadIdx.x; i < kBlankHalves * sizeof(Half) / sizeof(uint4); i += blockDim.x) {
    reinterpret_cast<uint4*>(halves)[i] = {};
  }
}

// A block takes a unit at a time: two warps its keys, and two its values.
template <class T, class Schedule>
__global__ void __launch_bounds__(32 * kQuantizeWarps, 4)
    quantize_kernel(const __grid_constant__ QuantizeParams<Schedule> params) {
  const auto& [source, quantized] = params;
  if (*quantized.unwanted) return;
  if (blockIdx.x == 0) {
    clear_blank(quantized.keys), clear_blank(quantized.key_scales), clear_blank(quantized.values);
  }
  const int warp = uniform(threadIdx.x / 32);
  // Backwards, because the cache still has the last values, and the first are wanted next.
  for (int index = quantized.all_units() - 1 - blockIdx.x; index >= 0; index -= gridDim.x) {
    const int plane = uint32_t(index) / quantized.units;
    const int half_unit = uint32_t(index) % quantized.units * 2 + warp % 2;
    const HalfReader<T> reader(source.schedule, quantized.planes, plane, half_unit);
    if (reader.unit.empty()) continue;
    const int64_t target = quantized.first_half(plane) + half_unit;
    const auto& channels = quantized.channels[plane];
    if (warp < 2) {
      quantize_keys(reader, source.k, channels, quantized.keys[target],
                    quantized.key_scales[target]);
    } else {
      quantize_values(reader, source.v, channels, quantized.values[target]);
    }
  }
}

template <class T, class Schedule>
void quantize(const AttnCall& call, const Source<Schedule>& source, const Quantized& quantized) {
  // Few enough that they end soon when they are unwanted.
  constexpr int kBlocksPerMultiprocessor = 32;
  const int blocks =
      smaller(quantized.all_units(), kBlocksPerMultiprocessor * call.multiprocessors);
  launch(quantize_kernel<T, Schedule>, blocks, 32 * kQuantizeWarps, 0, call,
         QuantizeParams<Schedule>{source, quantized});
}

}  // namespace attn::eight_bit
