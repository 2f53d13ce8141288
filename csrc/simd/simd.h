// The vectors that kernels are written in. An instruction set's header gives the vector width, the
// tile shape, a fused multiply-add and its dot products; the rest is common to all.
#pragma once

#include <cstdint>
#include <cstring>
#include <utility>

#if defined(REPRISE_PORTABLE)
#include "portable.h"
#elif defined(__AVX512F__)
#include "avx512.h"
#elif defined(__AVX2__)
#include "avx2.h"
#else
#include "neon.h"
#endif

#define REPRISE_INLINE __attribute__((always_inline)) inline
#define REPRISE_NOINLINE __attribute__((noinline))
#define REPRISE_UNROLL _Pragma("GCC unroll 16")
#define REPRISE_ROLLED _Pragma("GCC unroll 1")

namespace reprise::REPRISE_ISA {

using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = int16_t __attribute__((vector_size(2 * kLanes)));
using Bytes = int8_t __attribute__((vector_size(kLanes)));
using Octets = uint8_t __attribute__((vector_size(4 * kLanes)));

constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
constexpr int round_up(int a, int b) { return ceil_div(a, b) * b; }

// These stand in for std::min and std::max, whose code the linker could take from the object file
// of an instruction set that the processor lacks.
template <class T>
T min(T a, T b) {
  return a < b ? a : b;
}
template <class T>
T max(T a, T b) {
  return a > b ? a : b;
}

template <class T = Floats>
T load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
void store(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

// For the ragged end of a row, where only `count` floats may be left.
inline Floats load_first(const float* from, int count) {
  if (count >= kLanes) return load(from);
  float padded[kLanes];
  for (int i = 0; i < kLanes; ++i) padded[i] = i < count ? from[i] : 0;
  return load(padded);
}

inline void store_first(float* to, Floats value, int count) {
  if (count >= kLanes) return store(to, value);
  for (int i = 0; i < kLanes; ++i) {
    if (i < count) to[i] = value[i];
  }
}

inline Floats splat(float x) { return x - Floats{}; }
inline Ints splat(int32_t x) { return x - Ints{}; }

inline Ints load_splat(const void* from) { return splat(load<int32_t>(from)); }

constexpr auto kEachLane = std::make_integer_sequence<int, kLanes>();

inline Ints lane_numbers() {
  return []<int... I>(std::integer_sequence<int, I...>) { return Ints{I...}; }(kEachLane);
}

// Swaps each lane with the one `Distance` away.
template <int Distance>
Floats exchange(Floats x) {
  return [&]<int... I>(std::integer_sequence<int, I...>) {
#ifdef __clang__
    return __builtin_shufflevector(x, x, (I ^ Distance)...);
#else
    return __builtin_shuffle(x, Ints{(I ^ Distance)...});
#endif
  }(kEachLane);
}

template <int Distance = 1>
REPRISE_INLINE void transpose(Floats (&rows)[kLanes]) {
  const Ints far = (lane_numbers() & Distance) != 0;
  REPRISE_UNROLL
  for (int row = 0; row < kLanes; ++row) {
    if (row & Distance) continue;
    const Floats a = rows[row], b = rows[row + Distance];
    rows[row] = far ? exchange<Distance>(b) : a;
    rows[row + Distance] = far ? b : exchange<Distance>(a);
  }
  if constexpr (2 * Distance < kLanes) transpose<2 * Distance>(rows);
}

template <int Distance = kLanes / 2, class Combine>
REPRISE_INLINE float reduce(Floats x, Combine combine) {
  if constexpr (Distance == 0) {
    return x[0];
  } else {
    return reduce<Distance / 2>(combine(x, exchange<Distance>(x)), combine);
  }
}

inline float sum_of(Floats x) {
  return reduce(x, [](Floats a, Floats b) { return a + b; });
}

inline int32_t sum_of(Ints x) {
  const auto add = [](Floats a, Floats b) { return Floats(Words(a) + Words(b)); };
  return __builtin_bit_cast(int32_t, reduce(Floats(x), add));
}

inline float max_of(Floats x) {
  return reduce(x, [](Floats a, Floats b) { return max(a, b); });
}

inline float sum_of_squares(const float* x, int count) {
  Floats sums{};
  int i = 0;
  for (; i + kLanes <= count; i += kLanes) sums = fma(load(x + i), load(x + i), sums);
  if (i < count) {
    const Floats rest = load_first(x + i, count - i);
    sums = fma(rest, rest, sums);
  }
  return sum_of(sums);
}

// Adding this to a float under 2^22 leaves the nearest integer in the sum's low bits.
constexpr float kRounder = 0x1.8p23f;

// 2^x for x up to 127, within 2e-7. It is exactly 0 below -64, which masks attention and keeps
// slow subnormals out of what follows. NaN stays NaN.
inline Floats exp2(Floats x) {
  const Floats shifted = x + (kRounder + 127);
  const Floats fraction = x - (shifted - (kRounder + 127));
  Floats y = fma(fraction, splat(0.00132647269f), splat(0.00967151266f));
  y = fma(fraction, y, splat(0.0555073374f));
  y = fma(fraction, y, splat(0.240222421f));
  y = fma(fraction, y, splat(0.693146978f));
  y = fma(fraction, y, splat(1.0f));
  return x < -64 ? Floats{} : y * Floats(Words(shifted) << 23);
}

constexpr float kLog2E = 1.44269504f;

}  // namespace reprise::REPRISE_ISA
