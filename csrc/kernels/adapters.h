// What each row's own adapter adds to a product: its input times two thin matrices.
#pragma once

#include "norm.h"
#include "tile.h"

namespace reprise::REPRISE_ISA {

template <class Weight>
class Adapting {
 public:
  // `held` is the part's slot of the rows' adapter.
  Adapting(const Adaptation& op, const AdapterPart& part, const std::byte* held)
      : op_(op), outputs_(part.outputs), column_(part.column), header_(load<AdapterHeader>(held)) {
    header_.rank = max(0, min(header_.rank, part.max_rank));
    down_ = reinterpret_cast<const Weight*>(held + sizeof(AdapterHeader));
    up_ = down_ + size_t(round_up(header_.rank, kAdapterStrip)) * op.inputs;
  }

  template <int Rows>
  REPRISE_NOINLINE void run(size_t first_row) const {
    float inner[Rows][kMaxAdapterRank];
    for (int rank = 0; rank < header_.rank; rank += kAdapterStrip) shrink(first_row, rank, inner);
    for (int output = 0; output < outputs_; output += kAdapterStrip) {
      Floats sums[Rows][kVectors] = {};
      accumulate(sums, inner, up_ + size_t(output) * header_.rank, header_.rank);
      REPRISE_UNROLL
      for (int r = 0; r < Rows; ++r) {
        REPRISE_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          const int left = outputs_ - output - v * kLanes;
          const size_t at = (first_row + r) * op_.width + column_ + output + v * kLanes;
          if (left <= 0) break;
          store_first(op_.out + at, load_first(op_.residual + at, left) + sums[r][v], left);
        }
      }
    }
  }

 private:
  static constexpr int kVectors = kAdapterStrip / kLanes;
  static constexpr int kAheadBytes = 2048;

  static Floats widened(const float* from) { return load(from); }
  static Floats widened(const uint16_t* from) { return load_float16(from); }

  template <int Rows, int Width>
  REPRISE_INLINE static void accumulate(Floats (&sums)[Rows][kVectors],
                                        const float (&x)[Rows][Width], const Weight* strip,
                                        int count) {
    for (int i = 0; i < count; ++i, strip += kAdapterStrip) {
      __builtin_prefetch(reinterpret_cast<const std::byte*>(strip) + kAheadBytes);
      REPRISE_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const Floats weights = widened(strip + v * kLanes);
        REPRISE_UNROLL
        for (int r = 0; r < Rows; ++r) sums[r][v] = fma(splat(x[r][i]), weights, sums[r][v]);
      }
    }
  }

  // One strip of the first product, from `rank` on.
  template <int Rows>
  void shrink(size_t first_row, int rank, float (&inner)[Rows][kMaxAdapterRank]) const {
    const int inputs = op_.inputs;
    Normed rows[Rows];
    for (int r = 0; r < Rows; ++r) rows[r] = {op_.in + (first_row + r) * inputs, inputs, op_.norm};
    Floats sums[Rows][kVectors] = {};
    for (int first = 0; first < inputs; first += kSegment) {
      const int count = min(kSegment, inputs - first);
      float x[Rows][kSegment];
      for (int r = 0; r < Rows; ++r) rows[r].read(first, round_up(count, kLanes), x[r]);
      accumulate(sums, x, down_ + size_t(rank) * inputs + size_t(first) * kAdapterStrip, count);
    }
    REPRISE_UNROLL
    for (int r = 0; r < Rows; ++r) {
      REPRISE_UNROLL
      for (int v = 0; v < kVectors; ++v)
        store(inner[r] + rank + v * kLanes, sums[r][v] * header_.scale);
    }
  }

  const Adaptation& op_;
  const int outputs_, column_;
  AdapterHeader header_;
  const Weight *down_, *up_;
};

inline void adapt(ThreadPool& pool, const Adaptation& op, const AdapterRun* runs, int count) {
  constexpr int kRows = kLanes > 4 ? 6 : 3;  // Twelve vectors of sums, or fewer.
  pool.run(count * op.part_count, [&](int task) {
    const AdapterRun run = runs[task / op.part_count];
    const AdapterPart& part = op.parts[task % op.part_count];
    const std::byte* held = part.slots + run.slot * part.slot_bytes;
    for (int row = run.first_row, stop = row + run.rows; row < stop; row += kRows) {
      with_constant<kRows>(stop - row, [&](auto rows) {
        if (op.is_float32) return Adapting<float>(op, part, held).run<rows>(row);
        Adapting<uint16_t>(op, part, held).run<rows>(row);
      });
    }
  });
}

}  // namespace reprise::REPRISE_ISA
