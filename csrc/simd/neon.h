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

inline Floats load_float16(const void* from) {
  return vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(static_cast<const uint8_t*>(from))));
}
inline Ints load_int8_as_int32(const void* from) {
  int32_t bytes;
  __builtin_memcpy(&bytes, from, sizeof bytes);
  return vmovl_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_s32(vdup_n_s32(bytes)))));
}
inline Ints load_int8_as_int16(const void* from) {
  return vreinterpretq_s32_s16(vmovl_s8(vld1_s8(static_cast<const int8_t*>(from))));
}

inline Ints look_up(Ints table, Ints indices) {
  return vreinterpretq_s32_u8(
      vqtbl1q_u8(vreinterpretq_u8_s32(table), vreinterpretq_u8_s32(indices)));
}

constexpr bool kFastInt16 = false;

inline Ints dot_int16(Ints sums, Ints a, Ints b) {
  const int16x8_t x = vreinterpretq_s16_s32(a), y = vreinterpretq_s16_s32(b);
  return sums + vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y));
}

constexpr int kInt8Bias = 0;
constexpr bool kInt8PairsSaturate = false;

inline Ints dot_int8(Ints sums, Ints a, Ints b) {
  return vdotq_s32(sums, vreinterpretq_s8_s32(a), vreinterpretq_s8_s32(b));
}

}  // namespace reprise::REPRISE_ISA
