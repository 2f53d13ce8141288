// A mixture of experts, as products over the rows that chose each expert.
//
// A product treats each row alone, and a row adds up its experts in the order of their numbers. So
// it makes no difference which other rows share an expert.
#pragma once

#include <vector>

#include "kernels.h"

namespace reprise {

struct Expert {
  Matrix gate_up, down;
  float scale;
};

// out = residual + the weighted sum of each row's `chosen` best experts of norm(in).
struct Mixture {
  std::vector<Expert> experts;
  int chosen;
  bool renormalize;  // Whether the weights are a softmax over the chosen, or over all.
  Activation activation;
  Norm norm;
  const float* in;
  const float* scores;
  const float* residual;
  float* out;
};

// Holds the working memory that all of a model's mixtures share.
class Mixer {
 public:
  void run(const Kernels& kernels, Pool& pool, const Mixture& op, int rows);

 private:
  struct Choice {
    size_t row;
    float weight;
  };

  void route(const Mixture& op, size_t row);

  std::vector<std::vector<Choice>> choices_;  // By expert.
  std::vector<int> ranking_;
  std::vector<float> outer_, inner_;
  std::vector<std::byte> scratch_;
};

}  // namespace reprise
