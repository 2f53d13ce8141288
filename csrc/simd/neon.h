// NEON with the dot-product extension: Apple silicon, and Graviton 2 and later.
#pragma once

#include <arm_neon.h>

#include <cstdint>

namespace reprise::REPRISE_ISA {

constexpr int kLanes = 4;
constexpr int kTileRows = 4, kTileVectors = 4;  // Widened bfloat16 operands take two registers.
using Floats = float __attribute__((vector_size(16)));
using Ints = int32_t __attribute__((vector_size(16)));

inline Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }

constexpr int kInt8Bias = 0;
constexpr bool kInt8PairsSaturate = false;

inline Ints dot_int8(Ints sums, Ints a, Ints b) {
  return vdotq_s32(sums, vreinterpretq_s8_s32(a), vreinterpretq_s8_s32(b));
}

}  // namespace reprise::REPRISE_ISA
