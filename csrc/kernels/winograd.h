// Winograd's inner product, which trades one multiply of every two for two adds:
//
//   a0 b0 + a1 b1  =  (a0 + b1) (a1 + b0)  -  a0 a1  -  b0 b1
//
// The last two terms belong to a row and to a column, so each is summed once and not for every
// output. They are the row's and the column's *correction*. In integers the identity is exact, so
// it changes no result. It pays on processors whose adders would idle beside the multipliers.
#pragma once

#include "formats.h"

namespace reprise::REPRISE_ISA {

// So many of a tile's vectors use it. The rest keep the multipliers as busy as the adders.
template <class Format>
constexpr int kWinogradVectors = Format::kWinograd ? kTileVectors * 3 / 4 : 0;

// Like each correction below, this is negated, for a sum to start from.
template <class Format>
int32_t row_correction(const typename Format::Value* values, int count) {
  using Pairs = uint64_t __attribute__((vector_size(sizeof(Ints))));
  Ints corrections{};
  for (int i = 0; i < count; i += 2 * kLanes) {
    const Ints lanes = i + 2 * lane_numbers() < count ? load<Ints>(values + i) : Ints{};
    corrections = Format::dot(corrections, lanes, Ints(Pairs(lanes) >> 32));
  }
  return -sum_of(corrections);
}

// Adds to `corrections` those of a vector of columns, which moves on by `stride` bytes a round.
template <class Format>
Ints column_corrections(Ints corrections, const std::byte* columns, int stride, int rounds) {
  Ints terms{};
  for (int round = 0; round < rounds; round += 2, columns += 2 * stride) {
    terms = Format::dot(terms, load<Ints>(columns), load<Ints>(columns + stride));
  }
  return Ints(Words(corrections) - Words(terms));
}

// Starts a tile's Winograd sums from their corrections. A sum may wrap around: only its end is in
// range.
template <int Winograd, int Rows, int Vectors, class Row>
REPRISE_INLINE void start_from_corrections(Ints (&sums)[Rows][Vectors], const Row* rows,
                                           const void* column_corrections) {
  REPRISE_UNROLL
  for (int v = 0; v < (Winograd < Vectors ? Winograd : Vectors); ++v) {
    const Words corrections = load<Words>(static_cast<const Words*>(column_corrections) + v);
    REPRISE_UNROLL
    for (int r = 0; r < Rows; ++r) sums[r][v] = Ints(corrections + uint32_t(rows[r].correction));
  }
}

}  // namespace reprise::REPRISE_ISA
