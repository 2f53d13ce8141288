// AVX-512 with VNNI, and with BF16 where the build enables it.
#pragma once

#include <immintrin.h>

#include <cstdint>

namespace reprise::REPRISE_ISA {

constexpr int kLanes = 16;
constexpr int kTileRows = 6, kTileVectors = 4;  // 24 sums, 4 operands and a broadcast of 32.
using Floats = float __attribute__((vector_size(64)));
using Ints = int32_t __attribute__((vector_size(64)));

inline Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

// The dot products are assembly because, given the intrinsics, GCC copies every sum to another
// register and back on each round of the inner loop.
#ifdef __AVX512BF16__
#define REPRISE_HAS_BF16_DOT
inline Floats dot_bf16(Floats sums, Ints a, Ints b) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  return sums;
}
#else
#define REPRISE_HAS_INT16_DOT
inline Ints dot_int16(Ints sums, Ints a, Ints b) {
  asm("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  return sums;
}
#endif

// The instruction takes `b` unsigned, so its bytes are stored with this added.
constexpr int kInt8Bias = 128;
inline Ints dot_int8(Ints sums, Ints a, Ints b) {
  asm("vpdpbusd %1, %2, %0" : "+v"(sums) : "v"(a), "v"(b));
  return sums;
}

}  // namespace reprise::REPRISE_ISA
