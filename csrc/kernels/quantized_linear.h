// Products with quantized matrices.
//
// Activations are rounded to integers in groups of 16 or 32, each with a scale of its own. A
// group's sum of products is an exact integer, and an output adds up its groups from first to last.
// A few rows read the codes where they lie, since memory is what they wait for. Many rows have each
// segment unpacked once. The sums are the same either way.
#pragma once

#include "linear.h"
#include "quantized_panels.h"

namespace reprise::REPRISE_ISA {

// One segment of one input row, rounded. The scratch buffer holds them as [segment][row].
template <class Format, int Group>
struct GroupedOperand {
  static constexpr int kGroups = kSegment / Group;

  void set(const float* x, int size, int center, float magnified) {
    for (int g = 0; g < size / Group; ++g, x += Group) {
      const float scale = Format::scale(x, Group), factor = scale > 1e-30f ? 1 / scale : 0;
      Floats totals{};
      for (int i = 0; i < Group; i += kLanes) {
        Format::narrow(values + g * Group + i, load(x + i), factor);
        totals += Floats(Format::round(load(x + i), factor)) - kRounder;
      }
      totals += exchange<1>(totals);
      if constexpr (kLanes > 4) totals += exchange<4>(totals);
      if constexpr (kLanes > 8) totals += exchange<8>(totals);
      const Ints integers = __builtin_convertvector(totals, Ints);
      corrections[g] = kInt8Bias ? Format::correction(integers, center) : 0;
      scales[g] = scale / magnified;
      negated_sums[g] = -scale * (totals[0] + totals[2]);
    }
  }

  typename Format::Value values[kSegment];
  int32_t corrections[kGroups];
  float scales[kGroups], negated_sums[kGroups];
};

// One segment of a panel, as a tile needs it.
struct Segment {
  Ints table;
  GroupNumbers scales, offsets;
  const std::byte* codes;
  int size;
  bool has_offsets;
};

// Asks for the weights that come later, some at each chunk of codes.
struct WeightStream {
  const std::byte* next;
  int bytes;

  REPRISE_INLINE void operator()() {
    for (int at = 0; at < bytes; at += kCacheLine) __builtin_prefetch(next + at, 0, kStreamLevel);
    next += bytes;
  }
};

template <class Codes, int Group, int Rows>
REPRISE_NOINLINE void quantized_tile(const GroupedOperand<typename Codes::Format, Group>* rows,
                                     const Segment& segment, Totals* __restrict totals,
                                     WeightStream& shared) {
  using Format = typename Codes::Format;
  constexpr int kRounds = Group / kPerLane<Format>, kChunkGroups = kChunkCodes / Group;
  const int groups = segment.size / Group;
  const std::byte* chunk = segment.codes;
  WeightStream stream = shared;  // A copy can live in registers.
  for (int first = 0; first < groups;
       first += kChunkGroups, chunk += Codes::kBits * kPanelRowBytes) {
    stream();
    REPRISE_UNROLL
    for (int part = 0; part < kChunkGroups; ++part) {
      const int g = first + part;
      Ints sums[Rows][kTileVectors];
      for_each_sum<Rows>([&](int r, int v) { sums[r][v] = splat(rows[r].corrections[g]); });
      REPRISE_UNROLL
      for (int round = 0; round < kRounds; ++round) {
        Ints b[kTileVectors];
        REPRISE_UNROLL
        for (int v = 0; v < kTileVectors; ++v) {
          b[v] = Codes::lanes(chunk + v * sizeof(Ints), part * kRounds + round, segment.table);
        }
        for_each_sum<Rows>([&](int r, int v) {
          const Ints a =
              splat(load<int32_t>(rows[r].values + g * Group + round * kPerLane<Format>));
          sums[r][v] = Format::dot(sums[r][v], a, b[v]);
        });
      }
      for_each_sum<Rows>([&](int r, int v) {
        const Floats sum = Format::total(sums[r][v]) * rows[r].scales[g];
        totals[r][v] = fma(sum, segment.scales[g][v], totals[r][v]);
      });
    }
  }
  shared = stream;
  if (!segment.has_offsets) return;
  Floats sums[Rows][kTileVectors];
  for_each_sum<Rows>([&](int r, int v) { sums[r][v] = totals[r][v]; });
  for (int g = 0; g < groups; ++g) {
    for_each_sum<Rows>([&](int r, int v) {
      sums[r][v] = fma(splat(rows[r].negated_sums[g]), segment.offsets[g][v], sums[r][v]);
    });
  }
  for_each_sum<Rows>([&](int r, int v) { totals[r][v] = sums[r][v]; });
}

template <class Codes, int Group>
class QuantizedProduct {
 public:
  using Format = typename Codes::Format;
  using Operand = GroupedOperand<Format, Group>;

  QuantizedProduct(const Linear& op, int rows)
      : op_(op),
        panels_(op.matrix),
        rows_(rows),
        operands_(reinterpret_cast<Operand*>(op.scratch)),
        table_(table_of(panels_.q)) {}

  void run(ThreadPool& pool) const {
    split_product(
        pool, panels_, rows_, sizeof(Operand), [&](int row) { narrow_row(row); },
        [&](int panel, int first, int rows) { multiply(panel, first, rows); });
  }

 private:
  static constexpr int kRounds = kChunkCodes / kPerLane<Format>;
  static constexpr int kDirectRows = 3;  // Up to so many, the registers have room to unpack too.
  static constexpr int kAheadBytes = 4096;

  void narrow_row(int row) const {
    const int inputs = op_.matrix.inputs;
    const Normed input(op_.in + size_t(row) * inputs, inputs, op_.norm);
    for (int s = 0; s < panels_.segments; ++s) {
      const int size = panels_.segment_size(s);
      float x[kSegment];
      if (op_.matrix.order) {
        input.gather(op_.matrix.order, s * kSegment, size, x);
      } else {
        input.read(s * kSegment, size, x);
      }
      operands_[size_t(s) * rows_ + row].set(x, size, Codes::kCenter, magnification(panels_.q));
    }
  }

  void multiply(int panel, int first, int rows) const {
    Totals totals[kMaxBand];
    std::memset(totals, 0, rows * sizeof(Totals));
    Ints unpacked[kSegment / kPerLane<Format>][kTileVectors];
    Segment segment;
    segment.table = table_;
    segment.has_offsets = panels_.has_offsets(Codes::kCenter);
    // The tiles share the fetching, so that memory is evenly busy with one row or a hundred.
    const int calls = ceil_div(rows, kTileRows) * (kSegment / kChunkCodes);
    for (int s = 0; s < panels_.segments; ++s) {
      const std::byte* packed = segment.codes = panels_.at(panel, s);
      const Operand* operands = operands_ + size_t(s) * rows_ + first;
      WeightStream stream{packed + max(kAheadBytes, 2 * panels_.segment_bytes),
                          ceil_div(panels_.segment_bytes, calls)};
      segment.size = panels_.segment_size(s);
      panels_.read_factors<Group>(packed, segment.size, Codes::kCenter, segment.scales,
                                  segment.offsets);
      if (rows <= kDirectRows) {
        with_constant<kDirectRows>(rows, [&](auto count) {
          quantized_tile<Codes, Group, count>(operands, segment, totals, stream);
        });
        continue;
      }
      unpack(packed, segment.size, unpacked);
      segment.codes = reinterpret_cast<const std::byte*>(unpacked);
      for_each_tile(rows, [&](int row, auto count) {
        if (s == panels_.segments - 1) prefetch_outputs(op_, panels_, panel, first + row, count);
        quantized_tile<ReadyCodes<Format>, Group, count>(operands + row, segment, totals + row,
                                                         stream);
      });
    }
    const float* biases = panels_.biases(panel);
    write_outputs(op_, panels_, panel, first, rows,
                  [&](int row, int v) { return totals[row][v] + load(biases + v * kLanes); });
  }

  void unpack(const std::byte* chunk, int size, Ints (*__restrict to)[kTileVectors]) const {
    for (; size > 0; size -= kChunkCodes, chunk += Codes::kBits * kPanelRowBytes, to += kRounds) {
      for_each_sum<kRounds>([&](int round, int v) {
        to[round][v] = Codes::lanes(chunk + v * sizeof(Ints), round, table_);
      });
    }
  }

  const Linear op_;
  const QuantizedPanels panels_;
  const int rows_;
  Operand* const operands_;
  const Ints table_;
};

// Calls `body` with the type of a matrix's product.
template <class Body>
void with_product(const Quantization& q, const Body& body) {
  bool has_small_groups = false;
  for (int f = 0; f < q.scale_count + q.offset_count; ++f)
    has_small_groups |= q.factors[f].span == 16;
  with_codes(q, [&]<class Codes>(Codes) {
    // Six bits always take small groups: see ShortProducts.
    if constexpr (Codes::kBits != 6) {
      if (!has_small_groups) return body(std::type_identity<QuantizedProduct<Codes, 32>>());
    }
    body(std::type_identity<QuantizedProduct<Codes, 16>>());
  });
}

inline size_t quantized_scratch_bytes(const Matrix& matrix, int rows) {
  size_t each = 0;
  with_product(matrix.quantization,
               [&](auto product) { each = sizeof(typename decltype(product)::type::Operand); });
  return each * ceil_div(matrix.inputs, kSegment) * rows;
}

inline void quantized_linear(ThreadPool& pool, const Linear& op, int rows) {
  with_product(op.matrix.quantization,
               [&](auto product) { typename decltype(product)::type(op, rows).run(pool); });
}

}  // namespace reprise::REPRISE_ISA
