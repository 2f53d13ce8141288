// Any processor: the compiler's own 128-bit vectors.
#pragma once

#include <cstdint>

namespace reprise::REPRISE_ISA {

constexpr int kLanes = 4;
constexpr int kTileRows = 4, kTileVectors = 2;
using Floats = float __attribute__((vector_size(16)));
using Ints = int32_t __attribute__((vector_size(16)));

inline Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }

inline Floats load_float16(const void* from) {
  using Words = uint32_t __attribute__((vector_size(16)));
  uint16_t halves[4];
  __builtin_memcpy(halves, from, sizeof halves);
  const Words bits = Words{halves[0], halves[1], halves[2], halves[3]} << 16;
  const Words magnitude = (bits & 0x7fffffff) >> 3;
  const Words finite = Words(Floats(magnitude) * 0x1p112f);
  return Floats((magnitude < 0x0f800000 ? finite : magnitude | 0x7f800000) | (bits & 0x80000000));
}
inline Ints load_int8_as_int32(const void* from) {
  const auto* x = static_cast<const int8_t*>(from);
  return Ints{x[0], x[1], x[2], x[3]};
}
inline Ints load_int8_as_int16(const void* from) {
  using Shorts = int16_t __attribute__((vector_size(16)));
  const auto* x = static_cast<const int8_t*>(from);
  return Ints(Shorts{x[0], x[1], x[2], x[3], x[4], x[5], x[6], x[7]});
}

inline Ints look_up(Ints table, Ints indices) {
  using Octets = uint8_t __attribute__((vector_size(16)));
  Octets found;
  for (int i = 0; i < 16; ++i) found[i] = Octets(table)[Octets(indices)[i]];
  return Ints(found);
}

constexpr bool kFastInt16 = false;

inline Ints dot_int16(Ints sums, Ints a, Ints b) {
  return sums + (a << 16 >> 16) * (b << 16 >> 16) + (a >> 16) * (b >> 16);
}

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
