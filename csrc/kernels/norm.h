// RMS and layer normalisation.
#pragma once

#include <cmath>

#include "../kernels.h"
#include "../simd/simd.h"

namespace reprise::REPRISE_ISA {

// A row of floats as seen through its norm, followed by any number of zeros.
class Normed {
 public:
  Normed() = default;
  Normed(const float* row, int width, Norm norm) : row_(row), gain_(norm.gain), width_(width) {
    if (gain_) factor_ = 1 / std::sqrt(sum_of_squares(row, width) / width + norm.epsilon);
  }

  // Copies `count` values, a whole number of vectors, starting at `first`.
  REPRISE_INLINE void read(int first, int count, float* to) const {
    int i = 0;
    for (const int whole = min(count, width_ - first) - kLanes; i <= whole; i += kLanes) {
      const Floats x = load(row_ + first + i);
      store(to + i, gain_ ? x * factor_ * load(gain_ + first + i) : x);
    }
    for (; i < count; i += kLanes) {
      const int at = min(first + i, width_), left = width_ - at;
      const Floats x = load_first(row_ + at, left);
      store(to + i, gain_ ? x * factor_ * load_first(gain_ + at, left) : x);
    }
  }

  // The same, of the values that `order` lists, if there is one.
  REPRISE_NOINLINE void gather(const int32_t* order, int first, int count, float* to) const {
    if (!order) return read(first, count, to);
    for (int i = first; i < first + count; ++i) {
      const float x = i < width_ ? row_[order[i]] : 0;
      *to++ = gain_ && i < width_ ? x * factor_ * gain_[order[i]] : x;
    }
  }

 private:
  const float* row_;
  const float* gain_;
  int width_;
  float factor_ = 1;
};

inline void layer_norm(const float* in, int width, Norm norm, const float* bias, float* out) {
  Floats total{};
  for (int i = 0; i < width; i += kLanes) total += load_first(in + i, width - i);
  const float mean = sum_of(total) / width;
  for (int i = 0; i < width; i += kLanes)
    store_first(out + i, load_first(in + i, width - i) - mean, width - i);
  const Normed centred(out, width, norm);
  for (int i = 0; i < width; i += kLanes) {
    float normed[kLanes];
    centred.read(i, kLanes, normed);
    store_first(out + i, load(normed) + load_first(bias + i, width - i), width - i);
  }
}

}  // namespace reprise::REPRISE_ISA
