// The codes of quantized weights: how they lie in memory, and what they are multiplied as.
//
// A column's 32 consecutive codes take as many 32-bit words as a code has bits. `lanes` gives the
// codes of one round of a product, for a vector of columns, from those words.
#pragma once

#include "panels.h"

namespace reprise::REPRISE_ISA {

constexpr int kChunkCodes = 32;

// Codes of any size, times 8-bit activations. On x86 a code is unsigned, and a group's sum starts
// from a correction that takes the code's center back out.
struct ByteProducts : Fixed8 {
  static float scale(const float* x, int count) {
    return Fixed8::scale(x, count, kInt8PairsSaturate);
  }
  static constexpr int kRoundsOf5Bits = 8;  // That a sum can hold, if they are not centered.

  static Ints product(Ints a, Ints b) { return dot(Ints{}, a, b); }
  // An integer scale in the form that `add_scaled` takes.
  static Ints multiplier(Ints scale) { return scale; }
  static Ints add_scaled(Ints totals, Ints sums, Ints multiplier) {
    return totals + sums * multiplier;
  }
  // From the activations' sums, as `round_group` gives them.
  static int32_t correction(Ints totals, int center) { return -center * (totals[0] + totals[2]); }
};

#ifdef REPRISE_HAS_SHORT_SUMS
// Without VNNI, a lane's two pairs of products are summed apart, in 16 bits. That takes one
// multiply in place of two. A sum may wrap around, but a group's total about the center fits: at
// most 32 codes of 5 bits, or 16 of 6.
struct ShortProducts : Fixed8 {
  static constexpr int kRoundsOf5Bits = 4;

  static Ints product(Ints a, Ints b) { return multiply_int8_in_halves(a, b); }
  static Ints multiplier(Ints scale) {  // Its low half, twice.
    return look_up(scale, lane_numbers() % 4 * 0x04040404 + 0x01000100);
  }
  static Ints add_scaled(Ints totals, Ints sums, Ints multiplier) {
    return totals + multiply_int16(sums, multiplier);
  }
  static int32_t correction(Ints totals, int center) {
    return int32_t(uint16_t(-center * totals[0]) | uint32_t(-center * totals[2]) << 16);
  }
  static Ints dot(Ints sums, Ints a, Ints b) { return dot_int8_in_halves(sums, a, b); }
  static Floats total(Ints sums) { return Fixed8::total(multiply_int16(sums, kOnes)); }
};
#else
using ShortProducts = ByteProducts;
#endif

// 16-bit codes, times activations of 12 bits, so that no sum of 32 overflows.
struct WideProducts : Fixed16 {
  static float scale(const float* x, int count) { return Fixed8::scale(x, count) * (127 / 2047.f); }
  static Ints product(Ints a, Ints b) { return dot(Ints{}, a, b); }
  static int32_t correction(Ints, int) { return 0; }
};

// The word at this index, for a vector of columns.
REPRISE_INLINE Words word(const std::byte* chunk, int index) {
  return load<Words>(chunk + index * kPanelRowBytes);
}

// Takes the center out of unsigned codes, where the processor multiplies signed ones.
template <int Center>
REPRISE_INLINE Ints centered(Words codes) {
  return Ints(kInt8Bias ? Octets(codes) : Octets(codes) - uint8_t{Center});
}

// Words 0 to 3 hold the low four bits of rounds 0 to 3, and above them those of rounds 4 to 7. The
// words after them hold the remaining bits of one round after another.
template <int Bits, int Center = 1 << (Bits - 1)>
struct SmallCodes {
  using Format = ShortProducts;
  static constexpr int kBits = Bits, kCenter = Center;

  REPRISE_INLINE static Words codes(const std::byte* chunk, int round) {
    const Words low = word(chunk, round % 4) >> (round / 4 * 4) & 0x0f0f0f0f;
    if constexpr (Bits == 4) return low;
    const int at = round * (Bits - 4), shift = at % 8;
    const Words high = word(chunk, 4 + at / 8);
    constexpr uint32_t kMask = ((1 << (Bits - 4)) - 1) * 0x10101010u;
    return low | ((shift < 4 ? high << (4 - shift) : high >> (shift - 4)) & kMask);
  }
  REPRISE_INLINE static Ints lanes(const std::byte* chunk, int round, Ints) {
    return centered<kCenter>(codes(chunk, round));
  }
};

// Four bits that stand for one of 16 bytes.
struct TableCodes {
  using Format = ByteProducts;
  static constexpr int kBits = 4, kCenter = 128;

  REPRISE_INLINE static Ints lanes(const std::byte* chunk, int round, Ints table) {
    return centered<kCenter>(Words(look_up(table, Ints(SmallCodes<4>::codes(chunk, round)))));
  }
};

struct ByteCodes {
  using Format = ByteProducts;
  static constexpr int kBits = 8, kCenter = 128;

  REPRISE_INLINE static Ints lanes(const std::byte* chunk, int round, Ints) {
    return centered<kCenter>(word(chunk, round));
  }
};

// FP8 (E4M3), as 64 times its value in 16 bits. That rounds the values under 1/8, by at most one
// part in 28,672 of the largest, which is finer than the 16-bit format rounds any weight.
struct Fp8Codes {
  using Format = WideProducts;
  static constexpr int kBits = 8, kCenter = 0;

  REPRISE_INLINE static Ints lanes(const std::byte* chunk, int round, Ints) {
    const auto integer = [&](int byte) {
      const Ints fields = Ints(word(chunk, round / 2) << (24 - 8 * byte)) >> 4;
      return Words(Floats((Words(fields) & 0x87f00000) + (126 << 23)) + kRounder);
    };
    return Ints((integer(round % 2 * 2) & 0xffff) | integer(round % 2 * 2 + 1) << 16);
  }
};

// Turns so many codes of a panel into lanes, for many rows to read.
template <class Codes>
REPRISE_NOINLINE void to_lanes(const std::byte* chunk, int count, Ints table,
                               Ints (*__restrict to)[kTileVectors]) {
  constexpr int kRounds = kChunkCodes / kPerLane<typename Codes::Format>;
  for (; count > 0; count -= kChunkCodes, chunk += Codes::kBits * kPanelRowBytes, to += kRounds) {
    for_each_sum<kRounds>([&](int round, int v) {
      to[round][v] = Codes::lanes(chunk + v * sizeof(Ints), round, table);
    });
  }
}

// Codes that have already been turned into lanes.
template <class Products>
struct ReadyCodes {
  using Format = Products;
  static constexpr int kBits = 8 * sizeof(typename Format::Value);

  REPRISE_INLINE static Ints lanes(const std::byte* chunk, int round, Ints) {
    return Ints(word(chunk, round));
  }
};

// Calls `body` with a value of the type that reads a matrix's codes.
template <class Body>
void with_codes(const Quantization& q, const Body& body) {
  if (q.coding == Coding::kE4M3) return body(Fp8Codes());
  if (q.coding == Coding::kTable) return body(TableCodes());
  if (q.bits == 4) return body(SmallCodes<4>());
  if (q.bits == 5) return body(SmallCodes<5>());
  return q.bits == 6 ? body(SmallCodes<6>()) : body(ByteCodes());
}

// Writes 32 codes, given as 8 rounds of four, as the `bits` words that the types above read.
inline void to_words(const uint32_t* rounds, int bits, uint32_t* words) {
  if (bits == 8) return void(std::memcpy(words, rounds, kChunkCodes));
  for (int i = 0; i < 4; ++i)
    words[i] = (rounds[i] & 0x0f0f0f0f) | (rounds[i + 4] & 0x0f0f0f0f) << 4;
  words[4] = words[5] = 0;
  for (int round = 0, at = 0; bits > 4 && round < 8; ++round, at += bits - 4) {
    words[4 + at / 8] |= (rounds[round] >> 4 & 0x03030303) << at % 8;
  }
}

}  // namespace reprise::REPRISE_ISA
