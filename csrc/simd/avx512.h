// AVX-512, with VNNI where the build enables it.
#pragma once

#include <immintrin.h>

#include <cstdint>

namespace reprise::REPRISE_ISA {

constexpr int kLanes = 16;
#ifdef REPRISE_ZEN
constexpr int kTileRows = 5, kTileVectors = 4;  // 20 sums, and two rounds' operands, of 32.
#else
constexpr int kTileRows = 6, kTileVectors = 4;  // 24 sums, 4 operands and a broadcast of 32.
#endif
using Floats = float __attribute__((vector_size(64)));
using Ints = int32_t __attribute__((vector_size(64)));

inline Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

// The forms without a mask make GCC 12 warn of its own uninitialized values.
inline Floats load_float16(const void* from) {
  return _mm512_maskz_cvtph_ps(0xffff, _mm256_loadu_si256(static_cast<const __m256i*>(from)));
}
inline Ints load_int8_as_int32(const void* from) {
  return Ints(
      _mm512_maskz_cvtepi8_epi32(0xffff, _mm_loadu_si128(static_cast<const __m128i*>(from))));
}
inline Ints load_int8_as_int16(const void* from) {
  return Ints(_mm512_cvtepi8_epi16(_mm256_loadu_si256(static_cast<const __m256i*>(from))));
}

}  // namespace reprise::REPRISE_ISA

#include "x86_dots.h"
