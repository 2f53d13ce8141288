// Winograd's inner product, which trades one multiply of every two for two adds:
//
//   a0 b0 + a1 b1  =  (a0 + b1) (a1 + b0)  -  a0 a1  -  b0 b1
//
// The last two terms belong to a row and to a column, so each is summed once and not for every
// output. Call them their *debts*. In integers the identity is exact, so it changes no result. It
// pays on processors whose adders would idle beside the multipliers.
#pragma once

#include "formats.h"

namespace reprise::REPRISE_ISA {

// So many of a tile's vectors use it. The rest keep the multipliers as busy as the adders.
template <class Format>
constexpr int kFoldedVectors = Format::kFolds ? kTileVectors * 3 / 4 : 0;

// Like each debt below, this is negated, for a sum to start from.
template <class Format>
int32_t row_debt(const typename Format::Value* values, int count) {
  using Pairs = uint64_t __attribute__((vector_size(sizeof(Ints))));
  Ints debts{};
  for (int i = 0; i < count; i += 2 * kLanes) {
    const Ints lanes = i + 2 * lane_numbers() < count ? load<Ints>(values + i) : Ints{};
    debts = Format::dot(debts, lanes, Ints(Pairs(lanes) >> 32));
  }
  return -sum_of(debts);
}

// Adds to `debts` those of a vector of columns, which moves on by `stride` bytes a round.
template <class Format>
Ints column_debts(Ints debts, const std::byte* columns, int stride, int rounds) {
  Ints owed{};
  for (int round = 0; round < rounds; round += 2, columns += 2 * stride) {
    owed = Format::dot(owed, load<Ints>(columns), load<Ints>(columns + stride));
  }
  return Ints(Words(debts) - Words(owed));
}

// Starts a tile's folded sums from their debts. A sum may wrap around: only its end is in range.
template <int Folded, int Rows, int Vectors, class Row>
REPRISE_INLINE void owe(Ints (&sums)[Rows][Vectors], const Row* rows, const void* column_debts) {
  REPRISE_UNROLL
  for (int v = 0; v < (Folded < Vectors ? Folded : Vectors); ++v) {
    const Words debts = load<Words>(static_cast<const Words*>(column_debts) + v);
    REPRISE_UNROLL
    for (int r = 0; r < Rows; ++r) sums[r][v] = Ints(debts + uint32_t(rows[r].debt));
  }
}

}  // namespace reprise::REPRISE_ISA
