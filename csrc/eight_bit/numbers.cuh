// Conversions from 16 bits to floats, and from floats to 8 bits.
#pragma once

#include "eight_bit/format.h"
#include "hopper/tile.cuh"
#include "hopper/unpack.cuh"

namespace attn::eight_bit {

// No range counts as smaller, so that its inverse is finite.
constexpr float kLeastRange = 1e-35f;

// Eight neighbouring channels of a token.
template <class T>
struct alignas(16) Piece {
  static constexpr int kChannels = 8;
  uint32_t pairs[kChannels / 2];

  __device__ float operator[](int i) const {
    const float2 pair = unpack<T>(pairs[i / 2]);
    return i % 2 ? pair.y : pair.x;
  }

  // An infinity would spoil a scale, or be rounded to a finite value. A NaN does neither.
  __device__ void turn_infinities_to_nan() {
#pragma unroll
    for (uint32_t& bits : pairs) {
      Pair<T>& pair = reinterpret_cast<Pair<T>&>(bits);
      pair = __hfma2(pair, Pair<T>{T(0.f), T(0.f)}, pair);
    }
  }
};

// Unlike fmaxf, it keeps a NaN.
__device__ __forceinline__ float at_least(float x, float limit) {
  float y;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(y) : "f"(x), "f"(limit));
  return y;
}

// Rounds four products, none of which is beyond 127.
__device__ __forceinline__ uint32_t pack_int8(const float* x, float factor) {
  // In a sum with 1.5 * 2^23, the integer part is the low bits.
  auto rounded = [&](int i) { return __float_as_uint(fmaf(x[i], factor, 12582912.f)); };
  return __byte_perm(__byte_perm(rounded(0), rounded(1), 0x40),
                     __byte_perm(rounded(2), rounded(3), 0x40), 0x5410);
}

__device__ __forceinline__ uint32_t pack_e4m3(float a, float b, float c, float d) {
  uint32_t bytes;
  asm("{\n"
      ".reg .b16 low, high;\n"
      "cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;\n"
      "cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;\n"
      "mov.b32 %0, {low, high};\n"
      "}"
      : "=r"(bytes)
      : "f"(a), "f"(b), "f"(c), "f"(d));
  return bytes;
}

}  // namespace attn::eight_bit
