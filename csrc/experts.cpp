#include "experts.h"

#include <algorithm>
#include <cmath>
#include <iterator>
#include <numeric>

namespace reprise {
namespace {

template <class T>
T* at_least(std::vector<T>& memory, size_t size) {
  memory.resize(std::max(memory.size(), size));
  return memory.data();
}

bool is_column(float number, size_t width) { return number >= 0 && number < float(width); }

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

// Moves the `count` best of the candidates to their front, and drops the others.
void keep_best(std::vector<int>& candidates, const std::vector<float>& scores, int count) {
  // NaN ranks first, so that the order is total and the row's result is NaN too.
  const auto rank = [&](int i) {
    return std::pair(std::isnan(scores[i]) ? -INFINITY : -scores[i], i);
  };
  std::partial_sort(candidates.begin(), candidates.begin() + count, candidates.end(),
                    [&](int a, int b) { return rank(a) < rank(b); });
  candidates.resize(count);
}

std::vector<int> range(int start, int count) {
  std::vector<int> numbers(count);
  std::iota(numbers.begin(), numbers.end(), start);
  return numbers;
}

}  // namespace

void top_k(const float* given, int width, const Ranking& ranking, int count, float* columns) {
  std::vector<float> scores(given, given + width), group_scores(ranking.groups);
  for (int i = 0; ranking.biases && i < width; ++i) {
    scores[i] = float(sigmoid(scores[i])) + ranking.biases[i];
  }
  const int size = width / ranking.groups;
  std::vector<int> groups = range(0, ranking.groups), candidates;
  if (ranking.kept_groups < ranking.groups) {
    for (const int group : groups) {
      std::vector<int> members = range(group * size, size);
      keep_best(members, scores, ranking.group_by);
      for (const int member : members) group_scores[group] += scores[member];
    }
    keep_best(groups, group_scores, ranking.kept_groups);
  }
  for (const int group : groups) {
    std::ranges::copy(range(group * size, size), std::back_inserter(candidates));
  }
  keep_best(candidates, scores, count);
  std::ranges::copy(candidates, columns);
}

void weigh(const Weighing& op, size_t row) {
  const auto at = [&](const float* values, float column) -> double {
    return is_column(column, op.width) ? values[int(column)] : NAN;
  };
  const float *scores = op.scores + row * op.width, *columns = op.columns + row * op.count;
  const auto term = [&](float column) {
    const double score = at(scores, column);
    return op.by_sigmoid ? sigmoid(score) : std::exp(score - at(scores, columns[0]));
  };
  double total = op.by_sigmoid && !op.renormalize;
  for (int i = 0; op.renormalize && i < op.count; ++i) total += term(columns[i]);
  for (int i = 0; !op.renormalize && !op.by_sigmoid && i < op.width; ++i) total += term(float(i));
  for (int i = 0; i < op.count; ++i) {
    op.out[row * op.count + i] = float(term(columns[i]) / total * at(op.scales, columns[i]));
  }
}

void GroupedProduct::run(ThreadPool& pool, const Kernels& kernels, const Mixture& op, int rows) {
  const size_t width = op.experts[0].down.outputs;
  choices_.resize(op.experts.size());
  for (auto& choices : choices_) choices.clear();
  for (size_t i = 0; i < size_t(rows) * op.count; ++i) {
    const float number = op.chosen[i];
    const bool exists = is_column(number, op.experts.size());
    auto& choices = choices_[exists ? int(number) : 0];
    if (!choices.empty() && choices.back().row == i / op.count) {
      choices.back().weight = NAN;  // Two threads would otherwise add to one row.
    } else {
      choices.push_back({i / op.count, exists ? op.weights[i] : NAN});
    }
  }
  pool.for_each_row(rows, 16, [&](int row) {
    if (op.residual) {
      std::copy_n(op.residual + row * width, width, op.out + row * width);
    } else {
      std::fill_n(op.out + row * width, width, 0.0f);
    }
  });

  for (size_t number = 0; number < op.experts.size(); ++number) {
    const auto& [gate_up, down, up] = op.experts[number];
    const std::vector<Choice>& choices = choices_[number];
    const int count = int(choices.size());
    if (!count) continue;
    float* outer = at_least(outer_, count * width);
    float* inner = at_least(inner_, size_t(count) * down.inputs);
    const auto multiply = [&](const Matrix& matrix, Norm norm, const float* in, float* out) {
      std::byte* scratch = at_least(scratch_, matrix.kernels->scratch_bytes(matrix, count));
      matrix.kernels->linear(pool, {matrix, norm, in, nullptr, out, scratch, op.activation}, count);
    };
    const auto for_each_choice = [&](const auto& body) {
      pool.for_each_row(count, 8, [&](int i) { body(choices[i], outer + i * width); });
    };
    for_each_choice(
        [&](Choice choice, float* x) { std::copy_n(op.in + choice.row * width, width, x); });
    if (up) {
      const int size = down.inputs;
      float *gates = at_least(halves_, 2 * size_t(count) * size),
            *ups = gates + size_t(count) * size;
      multiply(gate_up, op.norm, outer, gates);
      multiply(*up, op.norm, outer, ups);
      kernels.combine(pool, {ups, gates, nullptr, inner, size, size, {}, op.activation}, count);
    } else {
      multiply(gate_up, op.norm, outer, inner);
    }
    multiply(down, {}, inner, outer);
    for_each_choice([&](Choice choice, const float* y) {
      float* out = op.out + choice.row * width;
      for (size_t i = 0; i < width; ++i) out[i] += choice.weight * y[i];
    });
  }
}

}  // namespace reprise
