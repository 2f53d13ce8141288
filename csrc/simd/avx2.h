// AVX2 with FMA.
#pragma once

#include <immintrin.h>

#include <cstdint>

namespace reprise::REPRISE_ISA {

constexpr int kLanes = 8;
constexpr int kTileRows = 6, kTileVectors = 2;  // 12 sums, 2 operands, a broadcast and a product.
using Floats = float __attribute__((vector_size(32)));
using Ints = int32_t __attribute__((vector_size(32)));

inline Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

// As assembly, the addition stays beside its product. Left to itself, GCC computes a whole tile's
// products first and spills them.
inline Ints add_in_place(Ints sums, __m256i terms) {
  asm("vpaddd %1, %0, %0" : "+x"(sums) : "x"(terms));
  return sums;
}

#define REPRISE_HAS_INT16_DOT
inline Ints dot_int16(Ints sums, Ints a, Ints b) {
  return add_in_place(sums, _mm256_madd_epi16(__m256i(a), __m256i(b)));
}

// The instruction takes one operand unsigned, so b's signs move to a. Within ±127 a pair of
// products cannot saturate.
constexpr int kInt8Bias = 0;
inline Ints dot_int8(Ints sums, Ints a, Ints b) {
  const __m256i pairs =
      _mm256_maddubs_epi16(_mm256_abs_epi8(__m256i(b)), _mm256_sign_epi8(__m256i(a), __m256i(b)));
  return add_in_place(sums, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
}

}  // namespace reprise::REPRISE_ISA
