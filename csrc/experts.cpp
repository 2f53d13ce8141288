#include "experts.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace reprise {
namespace {

template <class T>
T* at_least(std::vector<T>& memory, size_t size) {
  memory.resize(std::max(memory.size(), size));
  return memory.data();
}

}  // namespace

void Mixer::route(const Mixture& op, size_t row) {
  const float* scores = op.scores + row * op.experts.size();
  // NaN ranks first, so that the order is total and the row's result is NaN too.
  const auto rank = [&](int i) {
    return std::pair(std::isnan(scores[i]) ? -INFINITY : -scores[i], i);
  };
  std::iota(ranking_.begin(), ranking_.end(), 0);
  std::partial_sort(ranking_.begin(), ranking_.begin() + op.chosen, ranking_.end(),
                    [&](int a, int b) { return rank(a) < rank(b); });
  const auto odds = [&](int i) { return std::exp(double(scores[i]) - scores[ranking_[0]]); };
  double total = 0;
  for (int i = 0; i < (op.renormalize ? op.chosen : int(ranking_.size())); ++i) {
    total += odds(op.renormalize ? ranking_[i] : i);
  }
  for (int i = 0; i < op.chosen; ++i) {
    const int expert = ranking_[i];
    choices_[expert].push_back({row, float(odds(expert) / total * op.experts[expert].scale)});
  }
}

void Mixer::run(const Kernels& kernels, Pool& pool, const Mixture& op, int rows) {
  const size_t width = op.experts[0].down.outputs;
  ranking_.resize(op.experts.size());
  choices_.resize(op.experts.size());
  for (auto& choices : choices_) choices.clear();
  for (int row = 0; row < rows; ++row) route(op, row);
  if (op.residual) {
    std::copy_n(op.residual, rows * width, op.out);
  } else {
    std::fill_n(op.out, rows * width, 0.0f);
  }

  for (size_t number = 0; number < op.experts.size(); ++number) {
    const Expert& expert = op.experts[number];
    const std::vector<Choice>& choices = choices_[number];
    const int count = int(choices.size());
    if (!count) continue;
    float* outer = at_least(outer_, count * width);
    float* inner = at_least(inner_, size_t(count) * expert.down.inputs);
    std::byte* scratch = at_least(scratch_, std::max(kernels.scratch_bytes(expert.gate_up, count),
                                                     kernels.scratch_bytes(expert.down, count)));
    constexpr int kTaskRows = 8;
    const auto for_each_choice = [&](const auto& body) {
      pool.run((count + kTaskRows - 1) / kTaskRows, [&](int task) {
        for (int i = task * kTaskRows; i < std::min(count, (task + 1) * kTaskRows); ++i) {
          body(choices[i], outer + i * width);
        }
      });
    };
    for_each_choice(
        [&](Choice choice, float* x) { std::copy_n(op.in + choice.row * width, width, x); });
    kernels.linear(pool, {expert.gate_up, op.norm, outer, nullptr, inner, scratch, op.activation},
                   count);
    kernels.linear(pool, {expert.down, {}, inner, nullptr, outer, scratch}, count);
    for_each_choice([&](Choice choice, const float* y) {
      float* out = op.out + choice.row * width;
      for (size_t i = 0; i < width; ++i) out[i] += choice.weight * y[i];
    });
  }
}

}  // namespace reprise
