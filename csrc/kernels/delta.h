// The gated delta rule, with the causal convolution before it and the gated norm after.
//
// The recurrence takes one token at a time in float32, and a state is all that it carries. So the
// result is the same wherever the tokens are cut, which the usual chunked form does not give.
//
// A layer's state is each value head's matrix, in strips of columns that fit the first-level cache,
// and then the convolution's last inputs.
#pragma once

#include "activations.h"

namespace reprise::REPRISE_ISA {

class DeltaRule {
 public:
  explicit DeltaRule(const Recurrence& op)
      : op_(op),
        shape_(op.shape),
        keys_(shape_.key_heads * shape_.key_dim),
        values_(shape_.value_heads * shape_.value_dim),
        channels_(2 * keys_ + values_),
        width_(channels_ + values_ + 2 * shape_.value_heads),
        strips_(ceil_div(shape_.value_dim, kStripColumns)),
        strip_floats_(shape_.key_dim * kStripColumns) {}

  void run(ThreadPool& pool, const StatePlan* plans, int sequences) const {
    const int heads = shape_.value_heads, parts = 2 * shape_.key_heads + heads;
    pool.run(sequences * parts, [&](int task) { convolve(plans[task / parts], task % parts); });
    pool.run(sequences * heads, [&](int task) { recur(plans[task / heads], task % heads); });
  }

 private:
  static constexpr int kVectors = kStripColumns / kLanes;

  float* state(int slot) const { return op_.states + slot * op_.slot_floats; }
  float* tail(int slot) const {
    return state(slot) + size_t(shape_.value_heads) * strips_ * strip_floats_;
  }

  // One head of queries, keys or values.
  void convolve(const StatePlan& plan, int part) const {
    const bool is_value = part >= 2 * shape_.key_heads;
    const int dim = is_value ? shape_.value_dim : shape_.key_dim, past = shape_.taps - 1;
    const int first = is_value ? 2 * keys_ + (part - 2 * shape_.key_heads) * dim : part * dim;
    const float zeros[kMaxHeadDim] = {};
    const auto input = [&](int row) {
      if (row >= plan.first_row) return op_.in + size_t(row) * width_ + first;
      const size_t age = past + row - plan.first_row;
      return plan.source < 0 ? zeros : tail(plan.source) + age * channels_ + first;
    };
    for (int row = plan.first_row; row < plan.saves[plan.save_count - 1].stop_row; ++row) {
      float* out = op_.scratch + size_t(row) * channels_ + first;
      for (int i = 0; i < dim; i += kLanes) {
        Floats sum{};
        for (int tap = 0; tap <= past; ++tap) {
          const Floats weights =
              load_first(op_.filter + size_t(tap) * channels_ + first + i, dim - i);
          sum = fma(weights, load_first(input(row - past + tap) + i, dim - i), sum);
        }
        store_first(out + i, gated_by(sum, sum), dim - i);
      }
      if (is_value) continue;
      float factor = 1 / std::sqrt(sum_of_squares(out, dim) + 1e-6f);
      if (part < shape_.key_heads) factor /= std::sqrt(float(dim));
      for (int i = 0; i < dim; ++i) out[i] *= factor;
    }
    for (const StateSave* save = plan.saves; save < plan.saves + plan.save_count; ++save) {
      for (int age = 0; age < past; ++age) {
        std::memmove(tail(save->slot) + size_t(age) * channels_ + first,
                     input(save->stop_row - past + age), dim * sizeof(float));
      }
    }
  }

  void recur(const StatePlan& plan, int head) const {
    const size_t floats = size_t(strips_) * strip_floats_, offset = head * floats;
    int row = plan.first_row, source = plan.source;
    for (const StateSave* save = plan.saves; save < plan.saves + plan.save_count;
         source = save++->slot) {
      float* matrix = state(save->slot) + offset;
      if (source < 0) {
        std::memset(matrix, 0, floats * sizeof(float));
      } else if (source != save->slot) {
        std::memcpy(matrix, state(source) + offset, floats * sizeof(float));
      }
      for (; row < save->stop_row; row += min(kRun, save->stop_row - row)) {
        advance(matrix, head, row, min(kRun, save->stop_row - row));
      }
    }
  }

  // So many tokens go through one strip before the next strip is read.
  static constexpr int kRun = 32;

  void advance(float* matrix, int head, int first_row, int rows) const {
    const int dim = shape_.value_dim, key_head = head / (shape_.value_heads / shape_.key_heads);
    float decays[kRun], strengths[kRun];
    for (int r = 0; r < rows; ++r) {
      const float* gates = op_.in + size_t(first_row + r) * width_ + channels_ + values_ + head;
      const double step = double(gates[shape_.value_heads]) + op_.step_bias[head];
      strengths[r] = float(1 / (1 + std::exp(-double(gates[0]))));
      decays[r] =
          float(std::exp(-op_.rates[head] * (step > 20 ? step : std::log1p(std::exp(step)))));
    }
    for (int column = 0; column < dim; column += kStripColumns, matrix += strip_floats_) {
      for (int r = 0; r < rows; ++r) {
        const float* x = op_.scratch + size_t(first_row + r) * channels_;
        const float* query = x + key_head * shape_.key_dim;
        float* out = op_.out + size_t(first_row + r) * values_ + head * dim + column;
        step(matrix, query, query + keys_, x + 2 * keys_ + head * dim + column, decays[r],
             strengths[r], out, dim - column);
      }
    }
    for (size_t row = first_row; row < size_t(first_row + rows); ++row) {
      float* out = op_.out + row * values_ + head * dim;
      const float* gate = op_.in + row * width_ + channels_ + head * dim;
      combine_row(
          {.in = out, .gate = gate, .out = out, .width = dim, .gate_width = dim, .norm = op_.norm},
          0);
    }
  }

  // The strip decays, is corrected towards recalling the value for the key, and answers the query.
  void step(float* strip, const float* query, const float* key, const float* value, float decay,
            float strength, float* out, int columns) const {
    const int depth = shape_.key_dim;
    Floats errors[kVectors] = {}, answers[kVectors] = {};
    for (int k = 0; k < depth; ++k) {
      REPRISE_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        errors[v] = fma(load(strip + k * kStripColumns + v * kLanes), splat(key[k]), errors[v]);
      }
    }
    REPRISE_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Floats wanted = load_first(value + min(v * kLanes, columns), columns - v * kLanes);
      errors[v] = (wanted - errors[v] * decay) * strength;
    }
    for (int k = 0; k < depth; ++k) {
      const Floats by_key = splat(key[k]), by_query = splat(query[k]);
      REPRISE_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        float* at = strip + k * kStripColumns + v * kLanes;
        const Floats updated = fma(errors[v], by_key, load(at) * decay);
        store(at, updated);
        answers[v] = fma(updated, by_query, answers[v]);
      }
    }
    REPRISE_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      store_first(out + min(v * kLanes, columns), answers[v], columns - v * kLanes);
    }
  }

  const Recurrence op_;
  const DeltaShape shape_;
  const int keys_, values_, channels_, width_, strips_, strip_floats_;
};

inline void recur(ThreadPool& pool, const Recurrence& op, const StatePlan* plans, int sequences) {
  DeltaRule(op).run(pool, plans, sequences);
}

}  // namespace reprise::REPRISE_ISA
