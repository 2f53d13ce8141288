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

}  // namespace reprise::REPRISE_ISA

#include "x86_dots.h"
