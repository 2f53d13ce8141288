// The nonlinear functions, and the kernel that does a row's arithmetic between products.
#pragma once

#include "norm.h"

namespace reprise::REPRISE_ISA {

// x * sigmoid(gate)
inline Floats gated_by(Floats x, Floats gate) {
  return x / (1 + exp2(min(splat(126.0f), gate * -kLog2E)));
}

inline Floats activate(Floats x, Activation activation) {
  // GELU's tanh approximation, written with the sigmoid.
  if (activation == Activation::kGelu)
    return gated_by(x, x * (1.59576912f + 0.0713548163f * x * x));
  return gated_by(activation == Activation::kSilu ? x : splat(1.0f), x);
}

inline void gelu(const float* in, float* out, int count) {
  for (int i = 0; i < count; i += kLanes)
    store_first(out + i, activate(load_first(in + i, count - i), Activation::kGelu), count - i);
}

// x times the normal distribution up to x. Its tail is Abramowitz and Stegun's 7.1.26, within 1e-7.
inline void exact_gelu(const float* in, float* out, int count) {
  for (int i = 0; i < count; i += kLanes) {
    const Floats x = load_first(in + i, count - i), size = max(x, -x);
    const Floats t = 1 / fma(size, splat(0.231641888f), splat(1.0f));
    Floats tail = fma(t, splat(0.530702714f), splat(-0.726576014f));
    tail = fma(t, fma(t, tail, splat(0.710706871f)), splat(-0.142248368f));
    tail = t * fma(t, tail, splat(0.127414796f)) * exp2(x * x * (-kLog2E / 2));
    store_first(out + i, fma(-size, tail, max(x, Floats{})), count - i);
  }
}

// activation(gate) * up or, as gpt-oss has it, the same of limited values, with one added to up.
REPRISE_INLINE Floats gate_and_multiply(Floats gate, Floats up, Activation activation) {
  if (activation != Activation::kClampedSilu) return activate(gate, activation) * up;
  const Floats limit = splat(7.0f), x = min(limit, gate);
  return gated_by(x, 1.702f * x) * (max(-limit, min(limit, up)) + 1);
}

// cap * tanh(x / cap)
inline Floats capped(Floats x, float cap) { return gated_by(splat(2 * cap), x * (2 / cap)) - cap; }

inline void combine_row(const Combine& op, size_t row) {
  const int width = op.width;
  const Normed x(op.in + row * width, width, op.norm);
  for (int i = 0; i < width; i += kLanes) {
    const size_t at = row * width + i;
    float normed[kLanes];
    x.read(i, kLanes, normed);
    Floats y = load(normed);
    if (op.gate) {
      const bool whole = op.gate_width == width;
      const Floats gate = whole ? load_first(op.gate + at, width - i) : splat(op.gate[row]);
      y = gate_and_multiply(gate, y, op.activation);
    }
    if (op.residual) y += load_first(op.residual + at, width - i);
    y *= op.scale;
    if (op.cap) y = capped(y, op.cap);
    store_first(op.out + at, y, width - i);
  }
}

inline void combine(ThreadPool& pool, const Combine& op, int rows) {
  pool.for_each_row(rows, 8, [&](int row) { combine_row(op, row); });
}

}  // namespace reprise::REPRISE_ISA
