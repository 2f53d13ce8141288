// Any processor: the compiler's own 128-bit vectors.
#pragma once

#include <cstdint>

namespace reprise::REPRISE_ISA {

constexpr int kLanes = 4;
constexpr int kTileRows = 4, kTileVectors = 2;
using Floats = float __attribute__((vector_size(16)));
using Ints = int32_t __attribute__((vector_size(16)));

inline Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }

constexpr int kInt8Bias = 0;
constexpr bool kInt8PairsSaturate = false;

inline Ints dot_int8(Ints sums, Ints a, Ints b) {
  using Shorts = int16_t __attribute__((vector_size(16)));
  const Shorts even = (Shorts(a) << 8 >> 8) * (Shorts(b) << 8 >> 8);
  const Shorts odd = (Shorts(a) >> 8) * (Shorts(b) >> 8);
  const Ints pairs = Ints(even + odd);  // Within ±127 a pair of products fits 16 bits.
  return sums + (pairs << 16 >> 16) + (pairs >> 16);
}

}  // namespace reprise::REPRISE_ISA
