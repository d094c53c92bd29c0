// Sizes, places and boxes on the three axes of a video.
#pragma once

#include "schedule/unit.h"

namespace attn {

struct Extent {
  int t, h, w;

  ATTN_HOST_DEVICE int volume() const { return t * h * w; }
  ATTN_HOST_DEVICE int flatten(Extent at) const { return (at.t * h + at.h) * w + at.w; }
  ATTN_HOST_DEVICE Extent unflatten(uint32_t i) const {
    const uint32_t row = i / uint32_t(w), plane = row / uint32_t(h);
    return {int(plane), int(row - plane * h), int(i - row * w)};
  }
};

ATTN_HOST_DEVICE Extent operator+(Extent a, Extent b) { return {a.t + b.t, a.h + b.h, a.w + b.w}; }
ATTN_HOST_DEVICE Extent operator*(Extent a, Extent b) { return {a.t * b.t, a.h * b.h, a.w * b.w}; }
ATTN_HOST_DEVICE Extent operator/(Extent a, Extent b) { return {a.t / b.t, a.h / b.h, a.w / b.w}; }
ATTN_HOST_DEVICE bool operator==(Extent a, Extent b) {
  return a.t == b.t && a.h == b.h && a.w == b.w;
}
ATTN_HOST_DEVICE Extent smaller(Extent a, Extent b) {
  return {smaller(a.t, b.t), smaller(a.h, b.h), smaller(a.w, b.w)};
}
ATTN_HOST_DEVICE Extent ceil_div(Extent a, Extent b) {
  return {ceil_div(a.t, b.t), ceil_div(a.h, b.h), ceil_div(a.w, b.w)};
}

// Part of one axis.
struct Span {
  int first, count;

  ATTN_HOST_DEVICE int end() const { return first + count; }
};

ATTN_HOST_DEVICE bool operator==(Span a, Span b) {
  return a.first == b.first && a.count == b.count;
}

// `span` is cut into parts of `side` tokens, and each but the last has `units` units. Returns the
// part that has unit `i`, which becomes its number there.
ATTN_HOST_DEVICE Span locate_part(Span span, int side, uint32_t units, uint32_t& i) {
  const uint32_t before = i / units;
  i -= before * units;
  const int first = span.first + before * side;
  return {first, smaller(side, span.end() - first)};
}

struct Box {
  Span t, h, w;

  ATTN_HOST_DEVICE Extent corner() const { return {t.first, h.first, w.first}; }
  ATTN_HOST_DEVICE Extent extent() const { return {t.count, h.count, w.count}; }
};

}  // namespace attn
