// How keys and values are kept in 8 bits. Each half unit is stored just as wgmma reads it from
// shared memory, padding first, so that a plain copy brings it there.
#pragma once

#include "schedule/unit.h"

namespace attn::eight_bit {

// At 64 the softmax is the limit in 16 bits already, and 8 gain nothing.
constexpr int kHeadSize = 128;
constexpr float kLargestInt8 = 127.f, kLargestE4m3 = 448.f;

// The keys of a half unit have four scales. A thread's scores all have the same one.
constexpr int kKeyGroups = 4, kGroupKeys = kHalfUnitTokens / kKeyGroups;

constexpr ATTN_HOST_DEVICE int key_in_group(int group, int i) {
  return i / 2 * 8 + group * 2 + i % 2;
}

// Values are stored in the order in which a thread's weights follow each other in wgmma's operand.
constexpr ATTN_HOST_DEVICE int key_at_place(int place) {
  return place / 16 * 16 + place / 2 % 2 * 8 + place / 4 % 4 * 2 + place % 2;
}

// wgmma's swizzle for rows of 32 or 128 bytes.
template <int kRowBytes>
constexpr ATTN_HOST_DEVICE uint32_t swizzled(uint32_t row, uint32_t byte) {
  const uint32_t offset = row * kRowBytes + byte;
  return offset ^ (offset / 128 % (kRowBytes / 16) * 16);
}

// int8, less the mean, a row for each key.
struct alignas(16) KeyHalf {
  uint8_t bytes[kHalfUnitTokens * kHeadSize];

  static ATTN_HOST_DEVICE uint32_t offset(int key, int channel) {
    return swizzled<kHeadSize>(key, channel);
  }
};

struct alignas(16) KeyScales {
  float of_group[kKeyGroups];
};

// e4m3, less the mean, a row for each channel: 8-bit wgmma cannot transpose.
struct alignas(16) ValueHalf {
  uint8_t bytes[kHeadSize * kHalfUnitTokens];

  static ATTN_HOST_DEVICE uint32_t offset(int place, int channel) {
    return swizzled<kHalfUnitTokens>(channel, place);
  }
};

// What holds for all keys and values of a plane, which is one KV head of one batch entry.
struct alignas(16) Channels {
  float key_mean[kHeadSize], value_mean[kHeadSize], value_scale[kHeadSize];
};

// The planes that are stored. An axis along which nothing changes is stored once.
struct Planes {
  int batch, heads;

  explicit Planes(const AttnCall& call) {
    const AttnLengths& lengths = call.op == ATTN_SLIDING_TILE ? call.sliding_tile.text_len
                                                              : call.block_sparse.kv_block_sizes;
    batch = call.k.batch_stride || call.v.batch_stride || lengths.batch_stride ? call.batch : 1;
    heads = call.k.head_stride || call.v.head_stride ? call.kv_heads : 1;
  }

  ATTN_HOST_DEVICE int count() const { return batch * heads; }
  ATTN_HOST_DEVICE int of(int entry, int kv_head) const {
    return smaller(entry, batch - 1) * heads + smaller(kv_head, heads - 1);
  }
};

// The arrays of halves start with a unit of zeros, which fills a step's empty place.
constexpr int kBlankHalves = 2;

struct Quantized {
  Planes planes;
  int units;                           // Of a plane.
  const uint32_t* unwanted = nullptr;  // If this is not 0, no kernel writes or reads the rest.
  Channels* channels = nullptr;
  KeyHalf* keys = nullptr;
  KeyScales* key_scales = nullptr;
  ValueHalf* values = nullptr;

  ATTN_HOST_DEVICE int all_units() const { return planes.count() * units; }
  ATTN_HOST_DEVICE int64_t first_half(int plane) const {
    return kBlankHalves + 2 * int64_t(plane) * units;
  }
  ATTN_HOST_DEVICE int64_t halves() const { return first_half(planes.count()); }
};

}  // namespace attn::eight_bit
