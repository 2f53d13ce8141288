// The Walsh-Hadamard transform, which makes eight bits enough.
//
// A few activations are a hundred times the size of the rest. Rotating both sides of a product
// leaves the product as it was, and spreads each such outlier over 64 values.
#pragma once

#include "../simd/simd.h"

namespace reprise::REPRISE_ISA {

constexpr int kRotationSize = 64;

template <int Distance = 1>
REPRISE_INLINE Floats mix_lanes(Floats x) {
  if constexpr (Distance == kLanes) {
    return x;
  } else {
    const Floats signs = (lane_numbers() & Distance) != 0 ? splat(-1.0f) : splat(1.0f);
    return mix_lanes<Distance * 2>(fma(x, signs, exchange<Distance>(x)));
  }
}

// Rotates each group of `Size` floats in place. Of 64, the rotation is its own inverse. Otherwise
// it also scales them, by sqrt(Size) / 8.
template <int Size = kRotationSize>
void hadamard(float* x, int count) {
  constexpr int kVectors = Size / kLanes;
  for (float* group = x; group < x + count; group += Size) {
    Floats parts[kVectors];
    for (int v = 0; v < kVectors; ++v) parts[v] = mix_lanes(load(group + v * kLanes) * 0.125f);
    REPRISE_UNROLL
    for (int distance = 1; distance < kVectors; distance *= 2) {
      REPRISE_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        if (v & distance) continue;
        const Floats a = parts[v], b = parts[v + distance];
        parts[v] = a + b;
        parts[v + distance] = a - b;
      }
    }
    for (int v = 0; v < kVectors; ++v) store(group + v * kLanes, parts[v]);
  }
}

// Rotates a key or a query, whose size is a multiple of 16, and keeps its length.
inline void rotate_head(float* x, int dim) {
  const int whole = dim / kRotationSize * kRotationSize;
  hadamard(x, whole);
  hadamard<16>(x + whole, dim - whole);
  for (int i = whole; i < dim; ++i) x[i] *= 2;
}

}  // namespace reprise::REPRISE_ISA
