// AVX2 with FMA and F16C, which came before it.
#pragma once

#include <immintrin.h>

#include <cstdint>

namespace reprise::REPRISE_ISA {

constexpr int kLanes = 8;
constexpr int kTileRows = 6, kTileVectors = 2;  // 12 sums, 2 operands, a broadcast and a product.
using Floats = float __attribute__((vector_size(32)));
using Ints = int32_t __attribute__((vector_size(32)));

inline Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

inline Floats load_float16(const void* from) {
  return _mm256_cvtph_ps(_mm_loadu_si128(static_cast<const __m128i*>(from)));
}

// GCC's own conversions of vectors take several instructions for each of these.
inline Ints load_int8_as_int32(const void* from) {
  return Ints(_mm256_cvtepi8_epi32(_mm_loadl_epi64(static_cast<const __m128i*>(from))));
}
inline Ints load_int8_as_int16(const void* from) {
  return Ints(_mm256_cvtepi8_epi16(_mm_loadu_si128(static_cast<const __m128i*>(from))));
}

}  // namespace reprise::REPRISE_ISA

#include "x86_dots.h"
