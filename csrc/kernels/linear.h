// Matrix products, with the norm before and the bias, gate or residual after.
//
// An output adds up its inputs in one fixed order. Threads split rows and panels, never inputs.
#pragma once

#include "norm.h"
#include "panels.h"

namespace reprise::REPRISE_ISA {

// One segment of one input row, narrowed. The scratch buffer holds them as [segment][row].
template <class Format>
struct Operand {
  typename Format::Value values[kSegment];
  float scale;
  int32_t start;  // Cancels what the weights' bias adds to an 8-bit sum.
};

template <class Format>
size_t scratch_bytes(const Matrix& matrix, int rows) {
  return sizeof(Operand<Format>) * Panels<Format>(matrix).segments * rows;
}

inline Floats silu(Floats x) { return x / (1 + exp2(min(splat(126.0f), x * -kLog2E))); }

template <class Format>
class Product {
 public:
  Product(const Linear& op, int rows)
      : op_(op),
        panels_(op.matrix),
        rows_(rows),
        operands_(reinterpret_cast<Operand<Format>*>(op.scratch)) {}

  void run(Pool& pool) const {
    pool.run(ceil_div(rows_, kNarrowRows), [&](int task) {
      const int first = task * kNarrowRows;
      for (int row = first; row < min(rows_, first + kNarrowRows); ++row) narrow_row(row);
    });
    const int fitting = kBandBytes / (sizeof(Operand<Format>) * panels_.segments);
    const int bands = ceil_div(rows_, max(kMinBand, min(kMaxBand, fitting)));
    const int band = round_up(ceil_div(rows_, bands), kTileRows);
    pool.run(ceil_div(rows_, band) * panels_.count, [&](int task) {
      const int first = task / panels_.count * band;
      multiply(task % panels_.count, first, min(band, rows_ - first));
    });
  }

 private:
  static constexpr int kNarrowRows = 4;
  // A band of rows stays in the second-level cache while the weights stream past it.
  static constexpr int kBandBytes = 384 << 10, kMinBand = 8 * kTileRows, kMaxBand = 32 * kTileRows;
  static constexpr int kLinesPerRound = ceil_div(kPanelRowBytes, kCacheLine);
  using Totals = Floats[kTileVectors];

  void narrow_row(int row) const {
    const Normed input(op_.in + size_t(row) * op_.matrix.inputs, op_.matrix.inputs, op_.norm);
    for (int segment = 0; segment < panels_.segments; ++segment) {
      const int size = panels_.segment_size(segment);
      Operand<Format>& operand = operands_[size_t(segment) * rows_ + row];
      float x[kSegment];
      input.read(segment * kSegment, size, x);
      if constexpr (kEightBit<Format>) hadamard(x, size);
      operand.scale = Format::scale(x, size);
      narrow<Format>(x, size, operand.scale, operand.values);
      if constexpr (kEightBit<Format>) {
        int sum = 0;
        for (int i = 0; i < size; ++i) sum += operand.values[i];
        operand.start = -kInt8Bias * sum;
      }
    }
  }

  void multiply(int panel, int first, int rows) const {
    Totals totals[kMaxBand];
    std::memset(totals, 0, rows * sizeof(Totals));
    // The tiles of a band share the work of fetching the weights ahead, so that the memory system
    // is evenly busy whether there is one row or a hundred.
    const int tiles = ceil_div(rows, kTileRows);
    if (tiles >= kLinesPerRound) {
      sweep<1>(panel, first, rows, totals, ceil_div(kPanelRowBytes, tiles));
    } else {
      sweep<kLinesPerRound>(panel, first, rows, totals, ceil_div(kCacheLine, tiles));
    }
    for (int row = 0; row < rows; ++row) finish(panel, first + row, totals[row]);
  }

  template <int Lines>
  void sweep(int panel, int first, int rows, Totals* totals, int stride) const {
    for (int segment = 0; segment < panels_.segments; ++segment) {
      const std::byte* weights = panels_.at(panel, segment * kSegment);
      const Operand<Format>* operands = operands_ + size_t(segment) * rows_ + first;
      const int rounds = panels_.segment_size(segment) / kPerLane<Format>;
      Prefetch<Lines> prefetch{weights + panels_.offset(kSegment), stride};
      for_each_tile(rows, [&](int row, auto count) {
        tile<count>(operands + row, weights, rounds, totals + row, prefetch);
      });
    }
  }

  template <int Rows, class Ahead>
  __attribute__((noinline)) static void tile(const Operand<Format>* operands,
                                             const std::byte* weights, int rounds, Totals* totals,
                                             Ahead& shared) {
    typename Format::Sums sums[Rows][kTileVectors];
    const std::byte* columns[kTileVectors];
    REPRISE_UNROLL
    for (int v = 0; v < kTileVectors; ++v) {
      columns[v] = weights + v * sizeof(Ints);
      REPRISE_UNROLL
      for (int r = 0; r < Rows; ++r) {
        if constexpr (kEightBit<Format>) {
          sums[r][v] = splat(operands[r].start);
        } else {
          sums[r][v] = typename Format::Sums{};
        }
      }
    }
    Ahead prefetch = shared;
    accumulate<Format>(sums, operands, 0, columns, kPanelRowBytes, rounds, prefetch);
    shared = prefetch;
    REPRISE_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const Floats scale = splat(operands[r].scale);
      REPRISE_UNROLL
      for (int v = 0; v < kTileVectors; ++v) {
        totals[r][v] = fma(Format::total(sums[r][v]), scale, totals[r][v]);
      }
    }
  }

  REPRISE_INLINE void finish(int panel, int row, const Totals& totals) const {
    const auto& footer = panels_.footer(panel);
    const auto neurons = [&](int v) {
      return fma(totals[v], load(footer.scales + v * kLanes), load(footer.biases + v * kLanes));
    };
    const int outputs = op_.matrix.outputs, first = panel * panels_.outputs_each;
    for (int v = 0; v * kLanes < min(panels_.outputs_each, outputs - first); ++v) {
      const int output = first + v * kLanes;
      const size_t at = size_t(row) * outputs + output;
      Floats y = op_.matrix.gated ? silu(neurons(v)) * neurons(v + kTileVectors / 2) : neurons(v);
      if (op_.residual) y += load_first(op_.residual + at, outputs - output);
      store_first(op_.out + at, y, outputs - output);
    }
  }

  const Linear op_;
  const Panels<Format> panels_;
  const int rows_;
  Operand<Format>* const operands_;
};

template <class Format>
void linear(Pool& pool, const Linear& op, int rows) {
  Product<Format>(op, rows).run(pool);
}

}  // namespace reprise::REPRISE_ISA
