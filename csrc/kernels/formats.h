// The number formats that products are computed in.
//
// A format packs one, two or four values into a 32-bit lane, and `dot` adds the products of two
// lanes to a sum. A run of floats is narrowed together: divided by the run's `scale`, then stored.
#pragma once

#include <cmath>
#include <type_traits>

#include "../simd/simd.h"

namespace reprise::REPRISE_ISA {

struct Floating {
  using Sums = Floats;
  static constexpr bool kFixedPoint = false, kWinograd = false;
  static float scale(const float*, int) { return 1; }
  static Floats total(Floats sums) { return sums; }
};

struct Float32 : Floating {
  using Value = float;
  static void narrow(Value* to, Floats x, float) { store(to, x); }
  static float widen(Value x) { return x; }
  static Floats dot(Floats sums, Ints a, Ints b) { return fma(Floats(a), Floats(b), sums); }
};

struct BFloat16 : Floating {
  using Value = uint16_t;

  static void narrow(Value* to, Floats x, float) {
    const Words nearest_even = Words(x) + 0x7fff + (Words(x) >> 16 & 1);
    store(to, __builtin_convertvector(nearest_even >> 16, Shorts));
  }

  static float widen(Value x) { return __builtin_bit_cast(float, uint32_t{x} << 16); }

  static Floats dot(Floats sums, Ints a, Ints b) {
    sums = fma(Floats(Words(a) & 0xffff0000), Floats(Words(b) & 0xffff0000), sums);
    return fma(Floats(Words(a) << 16), Floats(Words(b) << 16), sums);
  }
};

struct FixedPoint {
  using Sums = Ints;
  static constexpr bool kFixedPoint = true, kWinograd = false;
  static Floats total(Ints sums) { return __builtin_convertvector(sums, Floats); }
  static Ints round(Floats x, float factor) { return Ints(fma(x, splat(factor), splat(kRounder))); }
};

// For processors that multiply 16-bit integers twice as fast as floats.
// A run is scaled to a Euclidean length just under 2^15, so by Cauchy-Schwarz no value and no dot
// product overflows. Over 256 values the rounding error is about an eighth of bfloat16's.
struct Fixed16 : FixedPoint {
  using Value = int16_t;
  static constexpr float kLength = 32700, kPeak = kLength;

  static float scale(const float* x, int count) {
    return std::sqrt(sum_of_squares(x, count)) / kLength;
  }
  static void narrow(Value* to, Floats x, float factor) {
    store(to, __builtin_convertvector(round(x, factor), Shorts));
  }
  static float widen(Value x) { return x; }
  static Ints dot(Ints sums, Ints a, Ints b) { return dot_int16(sums, a, b); }
};

#if defined(REPRISE_ZEN)
// The same for Winograd's inner product, in which two values are added before they are multiplied.
struct Winograd16 : Fixed16 {
  static constexpr bool kWinograd = true;
  static constexpr float kPeak = 16383;

  static float scale(const float* x, int count) {
    Floats peak{};
    for (int i = 0; i < count; i += kLanes) peak = max(peak, max(load(x + i), -load(x + i)));
    return max(max_of(peak) / kPeak, Fixed16::scale(x, count));
  }
  static Ints dot_winograd(Ints sums, Ints a0, Ints a1, Ints b0, Ints b1) {
    return dot_winograd_int16(sums, a0, a1, b0, b1);
  }
};
using Half = Winograd16;
#else
using Half = std::conditional_t<kFastInt16, Fixed16, BFloat16>;
#endif

struct Fixed8 : FixedPoint {
  using Value = int8_t;

  // With `by_pairs`, the sum of two neighbours stays in range too. That costs half a bit.
  static float scale(const float* x, int count, bool by_pairs = false) {
    Floats peak{}, nans{};
    for (int i = 0; i < count; i += kLanes) {
      const Floats value = load(x + i), pair = value + exchange<1>(value);
      peak = max(peak, max(value, -value));
      if (by_pairs) peak = max(peak, max(pair, -pair));
      nans += value * 0;  // A maximum may drop a NaN, which must reach the logits.
    }
    return max_of(peak) / 127 + sum_of(nans);
  }
  static void narrow(Value* to, Floats x, float factor) {
    store(to, __builtin_convertvector(__builtin_convertvector(round(x, factor), Shorts), Bytes));
  }
  static float widen(Value x) { return x; }
  static Ints dot(Ints sums, Ints a, Ints b) { return dot_int8(sums, a, b); }
};

// An 8-bit KV cache. Its keys and values widen as they are read, so that queries and attention's
// weights keep their 16 bits.
struct Stored8 : Fixed16 {};

// The format in which a product's columns lie in memory.
template <class Format>
using Storage = std::conditional_t<std::is_same_v<Format, Stored8>, Fixed8, Format>;

template <class Format>
REPRISE_INLINE Ints load_columns(const std::byte* from) {
  return std::is_same_v<Format, Stored8> ? load_int8_as_int16(from) : load<Ints>(from);
}

template <class Format>
constexpr int kPerLane = 4 / sizeof(typename Format::Value);

// The bytes in memory of one column's lane.
template <class Format>
constexpr int kLaneBytes = kPerLane<Format> * sizeof(typename Storage<Format>::Value);

// Narrows `count` floats, a whole number of vectors, by a scale that suits them.
template <class Format>
REPRISE_INLINE void narrow(const float* x, int count, float scale, typename Format::Value* to) {
  const float factor = scale > 1e-30f ? 1 / scale : 0;
  for (int i = 0; i < count; i += kLanes) Format::narrow(to + i, load(x + i), factor);
}

}  // namespace reprise::REPRISE_ISA
