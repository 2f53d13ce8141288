// x86's dot products, at whatever width `Ints` has.
//
// They are assembly because, given the intrinsics, GCC copies every sum to another register and
// back on each round of the inner loop, or computes a whole tile's products first and spills them.
#pragma once

namespace reprise::REPRISE_ISA {

// Whether 16-bit integers multiply faster than floats.
constexpr bool kFastInt16 = true;

// Each byte's entry in a table of 16, which repeats through the vector.
inline Ints look_up(Ints table, Ints indices) {
  Ints found;
  asm("vpshufb %2, %1, %0" : "=v"(found) : "v"(table), "v"(indices));
  return found;
}

// The 8-bit instructions take `b` unsigned, so its bytes are stored with this added.
constexpr int kInt8Bias = 128;

#ifdef __AVX512VNNI__
constexpr bool kInt8PairsSaturate = false;

inline Ints dot_int16(Ints sums, Ints a, Ints b) {
  asm("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  return sums;
}

// The dot product of a0 + b1 and a1 + b0.
inline Ints dot_winograd_int16(Ints sums, Ints a0, Ints a1, Ints b0, Ints b1) {
  Ints left, right;
  asm("vpaddw %3, %6, %1\n\tvpaddw %4, %5, %2\n\tvpdpwssd %1, %2, %0"
      : "+v"(sums), "=&v"(left), "=&v"(right)
      : "v"(a0), "v"(a1), "v"(b0), "v"(b1));
  return sums;
}

inline Ints dot_int8(Ints sums, Ints a, Ints b) {
  asm("vpdpbusd %1, %2, %0" : "+v"(sums) : "v"(a), "v"(b));
  return sums;
}
#else
// A pair of 8-bit products is added in 16 bits, so a pair of `a` may sum to at most ±128.
constexpr bool kInt8PairsSaturate = true;

inline Ints dot_int16(Ints sums, Ints a, Ints b) {
  Ints terms;
  asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+v"(sums), "=&v"(terms) : "v"(a), "v"(b));
  return sums;
}

constexpr Ints kOnes = Ints{} + 0x00010001;

#define REPRISE_HAS_SHORT_SUMS
// Each half of a lane gets the products of its own two bytes.
inline Ints dot_int8_in_halves(Ints sums, Ints a, Ints b) {
  Ints terms;
  asm("vpmaddubsw %2, %3, %1\n\tvpaddw %1, %0, %0" : "+v"(sums), "=&v"(terms) : "v"(a), "v"(b));
  return sums;
}

inline Ints multiply_int8_in_halves(Ints a, Ints b) {
  Ints terms;
  asm("vpmaddubsw %1, %2, %0" : "=v"(terms) : "v"(a), "v"(b));
  return terms;
}

// The sum of a lane's two products.
inline Ints multiply_int16(Ints a, Ints b) {
  Ints terms;
  asm("vpmaddwd %2, %1, %0" : "=v"(terms) : "v"(a), "v"(b));
  return terms;
}

inline Ints dot_int8(Ints sums, Ints a, Ints b) {
  Ints terms;
  asm("vpmaddubsw %2, %3, %1\n\tvpmaddwd %4, %1, %1\n\tvpaddd %1, %0, %0"
      : "+v"(sums), "=&v"(terms)
#ifdef __AVX512F__
      : "v"(a), "v"(b), "v"(kOnes));
#else
      : "v"(a), "v"(b), "m"(kOnes));  // AVX2 has no register left for them.
#endif
  return sums;
}
#endif

}  // namespace reprise::REPRISE_ISA
