#include "program.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstring>
#include <span>

namespace reprise {
namespace {

// Calls `body(row)` for each row, a few rows to a task.
template <class Body>
void for_each_row(ThreadPool& pool, int rows, const Body& body) {
  pool.for_each_row(rows, 16, [&](int row) { body(size_t(row)); });
}

bool all_below(std::span<const int32_t> ids, int limit) {
  return std::all_of(ids.begin(), ids.end(), [&](int32_t id) { return id >= 0 && id < limit; });
}

// Another thread could change an array between its check and its use.
template <class Ids>
std::vector<int32_t> copied(const Ids& ids) {
  return {aligned(ids.data()), ids.data() + ids.size()};
}

template <class... Options>
bool overlaps(const Buffer& out, const nb::ndarray<Options...>& in) {
  const auto a = reinterpret_cast<uintptr_t>(out.data()),
             b = reinterpret_cast<uintptr_t>(in.data());
  return std::max(a, b) < std::min(a + out.nbytes(), b + in.nbytes());
}

template <class Input>
bool overlaps(const Buffer& out, const std::optional<Input>& in) {
  return in && overlaps(out, *in);
}

// Threads would race to read what others write.
template <class... Inputs>
void require_apart(const Buffer& out, const Inputs&... inputs) {
  require(!(overlaps(out, inputs) || ...), "an output overlaps an input");
}

}  // namespace

template <class Kept>
void Program::keep(const Kept& array) {
  require(!has_run_, "a program that has run takes no more calls");
  kept_.emplace_back(array);
}

void Program::record(const char* kind, bool logit_rows, decltype(Call::run) run, int group) {
  calls_.push_back({&seconds[kind], logit_rows, group, std::move(run)});
}

template <class Body>
void Program::map_rows(Buffer& in, Buffer& out, Body body) {
  const size_t width = in.shape(1);
  const float* from = use(in, width, false);
  float* to = use(out, width, false);
  require_apart(out, in);
  record("combine", false, [=, this](const Position*, int rows) {
    for_each_row(device_.pool, rows,
                 [&](size_t row) { body(from + row * width, to + row * width, int(width)); });
  });
}

float* Program::use(Buffer& buffer, size_t width, bool logit_rows) {
  require(buffer.shape(1) == width, "a buffer has the wrong width");
  require(width > 0 && width < kMaxSide, "a buffer is empty or too wide");
  keep(buffer);
  max_rows_[logit_rows] = std::min({max_rows_[logit_rows], buffer.shape(0), kMaxValues / width});
  return aligned(buffer.data());
}

Norm Program::use(const Gain& gain, size_t width, float epsilon) {
  return gain ? Norm{use(*gain, width), epsilon} : Norm{};
}

const float* Program::use(const Vector& vector, size_t size) {
  require(vector.size() == size, "a vector of weights has the wrong size");
  keep(vector);
  return aligned(vector.data());
}

Matrix Program::use(const PackedMatrix& matrix) {
  keep(matrix.memory);
  return matrix.matrix;
}

Cache Program::use(const PagedCache& paged, int layer) {
  const Cache& cache = paged.cache;
  require(layer >= 0 && layer < cache.layers, "the cache has no such layer");
  require(!block_size_ || block_size_ == cache.block_size, "a program has one block size");
  keep(paged.memory);
  block_size_ = cache.block_size;
  blocks_.resize(std::max<size_t>(blocks_.size(), paged.group + 1), INT32_MAX);
  blocks_[paged.group] = std::min(blocks_[paged.group], cache.blocks);
  return cache;
}

int Program::query_heads(const Cache& cache, const Buffer& queries) const {
  const size_t width = queries.shape(1);
  require(width > 0 && width % (cache.heads * cache.head_dim) == 0,
          "each KV head must serve a whole number of query heads");
  require(width / cache.head_dim <= kMaxQueryHeads, "there are too many query heads");
  return int(width / cache.head_dim);
}

void Program::embed(const PackedMatrix& table, Buffer out) {
  const Matrix matrix = use(table);
  require(!matrix.gated, "an embedding cannot be gated");
  vocabulary_ = std::min(vocabulary_, matrix.outputs);
  float* to = use(out, matrix.inputs, false);
  require_apart(out, table.memory);
  record("embed", false, [=, this](const Position*, int rows) {
    for_each_row(device_.pool, rows, [&](size_t row) {
      matrix.kernels->unpack(matrix, tokens_[row], to + row * matrix.inputs);
    });
  });
}

void Program::feed(std::optional<Buffer> in, Buffer features, size_t first, Buffer out) {
  const size_t width = out.shape(1), stride = features.shape(1);
  require(first < stride && first + width <= stride, "the features are too narrow");
  const float* own = use(features, stride, false) + first;
  const float* from = in ? use(*in, width, false) : nullptr;
  float* to = use(out, width, false);
  require_apart(out, in, features);
  record("embed", false, [=, this](const Position*, int rows) {
    for_each_row(device_.pool, rows, [&](size_t row) {
      if (!details_.empty() && details_[row].is_fed) {
        std::copy_n(own + row * stride, width, to + row * width);
      } else if (from) {
        std::copy_n(from + row * width, width, to + row * width);
      } else {
        std::fill_n(to + row * width, width, 0.0f);
      }
    });
  });
}

void Program::angles(Array<const float, 1> frequencies, Buffer out, float magnitude,
                     std::optional<Indices> axes) {
  const size_t half = frequencies.size();
  const Ids axis = axes ? copied(*axes) : Ids();
  require(!axes || (axis.size() == half && all_below(axis, 3)), "each frequency needs an axis");
  const float* from = use(frequencies, half);
  float* to = use(out, 2 * half, false);
  require_apart(out, frequencies);
  record("angles", false, [=, this](const Position* positions, int rows) {
    for_each_row(device_.pool, rows, [&](size_t row) {
      for (size_t i = 0; i < half; ++i) {
        const bool has_place = !axis.empty() && !details_.empty();
        const int position = has_place ? details_[row].place[axis[i]] : positions[row].position;
        // The product is rounded to float32, as it was when the models were trained.
        const double angle = float(position) * from[i];
        const double length = from[i] ? magnitude : 1;
        to[2 * half * row + i] = float(length * std::cos(angle));
        to[2 * half * row + half + i] = float(length * std::sin(angle));
      }
    });
  });
}

void Program::linear(const std::vector<const PackedMatrix*>& parts, Buffer in, Gain gain,
                     float epsilon, std::optional<Buffer> residual, Buffer out, bool logit_rows,
                     Activation activation, bool by_head) {
  require(!by_head || !gain, "a product by head has no norm");
  size_t width = 0;
  for (const PackedMatrix* part : parts) {
    require(part && part->matrix.inputs * (by_head ? parts.size() : 1) == in.shape(1),
            "a matrix does not fit its input");
    require_apart(out, part->memory);
    width += part->matrix.outputs;
  }
  Linear op{.matrix = {},
            .norm = use(gain, in.shape(1), epsilon),
            .in = use(in, in.shape(1), logit_rows),
            .residual = residual ? use(*residual, width, logit_rows) : nullptr,
            .out = use(out, width, logit_rows),
            .scratch = nullptr,
            .activation = activation,
            .out_width = int(width),
            .in_width = int(in.shape(1))};
  require_apart(out, in, gain, residual);
  for (const PackedMatrix* part : parts) {
    op.matrix = use(*part);
    record("linear", logit_rows, [op, this](const Position*, int rows) mutable {
      scratch_.resize(std::max(scratch_.size(), op.matrix.kernels->scratch_bytes(op.matrix, rows)));
      op.scratch = scratch_.data();
      op.matrix.kernels->linear(device_.pool, op, rows);
    });
    op.out += op.matrix.outputs;
    if (op.residual) op.residual += op.matrix.outputs;
    if (by_head) op.in += op.matrix.inputs;
  }
}

void Program::adapt(const std::vector<AdapterSlots>& parts, bool is_float32, Buffer in, Gain gain,
                    float epsilon, Buffer residual, Buffer out, bool logit_rows) {
  const size_t inputs = in.shape(1), width = out.shape(1);
  const float* from = use(in, inputs, logit_rows);
  const auto padded = [](size_t size) {
    return (size + kAdapterStrip - 1) / kAdapterStrip * kAdapterStrip;
  };
  std::vector<AdapterPart> own;
  size_t column = 0;
  for (const auto& [slots, outputs] : parts) {
    require(outputs > 0 && outputs < kMaxSide, "an adapter is empty or too wide");
    const size_t bytes = slots.shape(1),
                 rank_bytes = (inputs + padded(outputs)) * (2 << is_float32);
    require(bytes >= sizeof(AdapterHeader) && bytes % sizeof(float) == 0, "a slot is too small");
    const size_t strips = (bytes - sizeof(AdapterHeader)) / rank_bytes / kAdapterStrip;
    const int max_rank = int(std::min<size_t>(kMaxAdapterRank, strips * kAdapterStrip));
    const auto* start = aligned(reinterpret_cast<const std::byte*>(slots.data()), sizeof(float));
    own.push_back({start, bytes, max_rank, int(column), int(outputs)});
    column += outputs;
    require(column <= width, "the adapters are wider than their product");
    require(slots.shape(0) < kMaxSide, "there are too many slots");
    require_apart(out, slots);
    keep(slots);
    adapter_slots_ = std::min(adapter_slots_, slots.shape(0));
  }
  require(column == width && own.size() <= kMaxQueryHeads, "the adapters do not fit their product");
  Adaptation op{.parts = nullptr,
                .part_count = int(own.size()),
                .is_float32 = is_float32,
                .norm = use(gain, inputs, epsilon),
                .in = from,
                .residual = use(residual, width, logit_rows),
                .out = use(out, width, logit_rows),
                .inputs = int(inputs),
                .width = int(width)};
  require_apart(out, in, gain, residual);
  record("adapt", logit_rows, [=, this](const Position*, int) mutable {
    const std::vector<AdapterRun>& runs = adapter_runs_[logit_rows];
    op.parts = own.data();
    device_.kernels.adapt(device_.pool, op, runs.data(), int(runs.size()));
  });
}

void Program::join(std::vector<Buffer> parts, Buffer out, bool logit_rows) {
  size_t width = 0;
  for (const Buffer& part : parts) width += part.shape(1);
  float* to = use(out, width, logit_rows);
  for (Buffer& part : parts) {
    const size_t size = part.shape(1);
    const float* from = use(part, size, logit_rows);
    require_apart(out, part);
    record("combine", logit_rows, [=, this](const Position*, int rows) {
      for_each_row(device_.pool, rows,
                   [&](size_t row) { std::copy_n(from + row * size, size, to + row * width); });
    });
    to += size;
  }
}

void Program::combine(Buffer in, Gain gain, float epsilon, std::optional<Buffer> gate,
                      Activation activation, std::optional<Buffer> residual, float scale, float cap,
                      Buffer out, bool logit_rows) {
  const int width = int(in.shape(1)), gate_width = gate && gate->shape(1) == 1 ? 1 : width;
  const Combine op{.in = use(in, width, logit_rows),
                   .gate = gate ? use(*gate, gate_width, logit_rows) : nullptr,
                   .residual = residual ? use(*residual, width, logit_rows) : nullptr,
                   .out = use(out, width, logit_rows),
                   .width = width,
                   .gate_width = gate_width,
                   .norm = use(gain, width, epsilon),
                   .activation = activation,
                   .scale = scale,
                   .cap = cap};
  require_apart(out, in, gain, gate, residual);
  record("combine", logit_rows, [op, this](const Position*, int rows) {
    device_.kernels.combine(device_.pool, op, rows);
  });
}

void Program::layer_norm(Buffer in, Vector gain, Vector bias, float epsilon, Buffer out) {
  const Norm norm = use(gain, in.shape(1), epsilon);
  const float* biases = use(bias, in.shape(1));
  require_apart(out, gain, bias);
  map_rows(in, out, [=, this](const float* from, float* to, int width) {
    device_.kernels.layer_norm(from, width, norm, biases, to);
  });
}

void Program::gelu(Buffer in, bool exact, Buffer out) {
  map_rows(in, out, exact ? device_.kernels.exact_gelu : device_.kernels.gelu);
}

void Program::clamp(Buffer in, float low, float high, Buffer out) {
  require(low <= high, "the bounds are out of order");
  map_rows(in, out, [=](const float* from, float* to, int width) {
    std::transform(from, from + width, to, [=](float x) { return std::clamp(x, low, high); });
  });
}

void Program::top_k(Buffer scores, Buffer out, bool logit_rows, std::optional<Vector> biases,
                    int groups, int kept_groups, int group_by) {
  const size_t width = scores.shape(1), count = out.shape(1);
  require(kept_groups > 0 && kept_groups <= groups && width % groups == 0 && group_by > 0 &&
              size_t(group_by) <= width / groups,
          "the columns do not fall into such groups");
  require(count <= width / groups * kept_groups, "more columns are wanted than there are");
  const Ranking ranking{biases ? use(*biases, width) : nullptr, groups, kept_groups, group_by};
  const float* from = use(scores, width, logit_rows);
  float* to = use(out, count, logit_rows);
  require_apart(out, scores, biases);
  record("experts", logit_rows, [=, this](const Position*, int rows) {
    for_each_row(device_.pool, rows, [&](size_t row) {
      reprise::top_k(from + row * width, int(width), ranking, int(count), to + row * count);
    });
  });
}

void Program::weigh(Buffer scores, Buffer columns, bool by_sigmoid, bool renormalize, Vector scales,
                    Buffer out, bool logit_rows) {
  const size_t width = scales.size(), count = columns.shape(1);
  const Weighing op{.scores = use(scores, width, logit_rows),
                    .columns = use(columns, count, logit_rows),
                    .scales = use(scales, width),
                    .out = use(out, count, logit_rows),
                    .width = int(width),
                    .count = int(count),
                    .by_sigmoid = by_sigmoid,
                    .renormalize = renormalize};
  require_apart(out, scores, columns, scales);
  record("experts", logit_rows, [op, this](const Position*, int rows) {
    for_each_row(device_.pool, rows, [&](size_t row) { reprise::weigh(op, row); });
  });
}

void Program::experts(const std::vector<const PackedMatrix*>& gate_ups,
                      const std::vector<const PackedMatrix*>& downs, Activation activation,
                      Buffer in, Gain gain, float epsilon, Buffer chosen, Buffer weights,
                      std::optional<Buffer> residual, Buffer out, bool logit_rows,
                      const std::vector<std::optional<const PackedMatrix*>>& ups) {
  const size_t width = in.shape(1), count = chosen.shape(1);
  require(!downs.empty() && gate_ups.size() == downs.size(), "each expert needs two matrices");
  Mixture op{.experts = {},
             .count = int(count),
             .activation = activation,
             .norm = use(gain, width, epsilon),
             .in = use(in, width, logit_rows),
             .chosen = use(chosen, count, logit_rows),
             .weights = use(weights, count, logit_rows),
             .residual = residual ? use(*residual, width, logit_rows) : nullptr,
             .out = use(out, width, logit_rows)};
  for (size_t i = 0; i < downs.size(); ++i) {
    require(gate_ups[i] && downs[i], "an expert lacks a matrix");
    Expert& expert = op.experts.emplace_back(Expert{use(*gate_ups[i]), use(*downs[i]), {}});
    if (i < ups.size() && ups[i]) expert.up = use(**ups[i]);
    for (const Matrix& first : {expert.gate_up, expert.up.value_or(expert.gate_up)}) {
      require(size_t(first.inputs) == width && first.outputs == expert.down.inputs &&
                  size_t(expert.down.outputs) == width,
              "an expert's matrices do not fit together");
    }
  }
  require_apart(out, in, gain, chosen, weights, residual);
  record("experts", logit_rows, [op, this](const Position*, int rows) {
    grouped_product_.run(device_.pool, device_.kernels, op, rows);
  });
}

void Program::recur(const States& states, int layer, Buffer in, Vector filter, Vector rates,
                    Vector step_bias, Vector gain, float epsilon, Buffer out) {
  require(layer >= 0 && layer < states.layers, "the states have no such layer");
  const DeltaShape shape = states.shape;
  const size_t heads = shape.value_heads, values = heads * shape.value_dim;
  const size_t channels = 2 * shape.key_heads * shape.key_dim + values;
  const size_t floats = States::slot_bytes(1, shape) / sizeof(float);
  keep(states.memory);
  state_slots_ = std::min(state_slots_.value_or(INT32_MAX), states.slots);
  Recurrence op{.shape = shape,
                .filter = use(filter, shape.taps * channels),
                .rates = use(rates, heads),
                .step_bias = use(step_bias, heads),
                .norm = use(gain, shape.value_dim, epsilon),
                .in = use(in, channels + values + 2 * heads, false),
                .out = use(out, values, false),
                .states = reinterpret_cast<float*>(states.memory.data()) + layer * floats,
                .slot_floats = states.layers * floats,
                .scratch = nullptr};
  require_apart(out, states.memory, in, filter, rates, step_bias, gain);
  record("recur", false, [op, channels, this](const Position*, int rows) mutable {
    convolved_.resize(std::max(convolved_.size(), rows * channels));
    op.scratch = convolved_.data();
    device_.kernels.recur(device_.pool, op, state_plans_.data(), int(state_plans_.size()));
  });
}

void Program::rotate(Buffer queries, Buffer angles, Gain gain, float epsilon, Buffer out,
                     bool logit_rows) {
  const size_t dim = angles.shape(1), width = queries.shape(1);
  require(dim > 0 && dim <= kMaxHeadDim && dim % 2 == 0 && width % dim == 0,
          "the queries must be whole heads, of an even size up to 512");
  const Store op{
      .cache = {&device_.kernels.kv(KvFormat::kFloat32), nullptr, 0, kPageTokens, 0, 0, int(dim)},
      .layer = 0,
      .query_heads = int(width / dim),
      .query_norm = use(gain, dim, epsilon),
      .key_norm = {},
      .qkv = use(queries, width, logit_rows),
      .angles = use(angles, dim, logit_rows),
      .queries = use(out, width, logit_rows)};
  require_apart(out, queries, angles, gain);
  record("store", logit_rows, [op, this](const Position* positions, int rows) {
    op.cache.kernels->store(device_.pool, op, positions, rows);
  });
}

void Program::store(const PagedCache& paged, int layer, Buffer qkv, Buffer angles, Gain query_gain,
                    Gain key_gain, float epsilon, Buffer out, Gain value_gain) {
  const Cache cache = use(paged, layer);
  require(!cache.turned_dim, "a latent cache takes latents");
  const int heads = query_heads(cache, out), dim = cache.head_dim;
  const Store op{.cache = cache,
                 .layer = layer,
                 .query_heads = heads,
                 .query_norm = use(query_gain, dim, epsilon),
                 .key_norm = use(key_gain, dim, epsilon),
                 .qkv = use(qkv, (heads + 2 * cache.heads) * dim, false),
                 .angles = use(angles, dim, false),
                 .queries = use(out, heads * dim, false),
                 .value_norm = use(value_gain, dim, epsilon)};
  require_apart(out, paged.memory, qkv, angles, query_gain, key_gain, value_gain);
  const auto call = [op, this](const Position* positions, int rows) {
    op.cache.kernels->store(device_.pool, op, positions, rows);
  };
  record("store", false, call, paged.group);
}

void Program::store_latent(const PagedCache& paged, int layer, Buffer keys, Buffer angles,
                           Gain gain, float epsilon) {
  const Cache cache = use(paged, layer);
  require(cache.turned_dim, "only a latent cache takes latents");
  const Store op{.cache = cache,
                 .layer = layer,
                 .query_heads = 0,
                 .query_norm = {},
                 .key_norm = use(gain, cache.head_dim, epsilon),
                 .qkv = use(keys, cache.head_dim + cache.turned_dim, false),
                 .angles = use(angles, cache.turned_dim, false),
                 .queries = nullptr};
  const auto call = [op, this](const Position* positions, int rows) {
    op.cache.kernels->store(device_.pool, op, positions, rows);
  };
  record("store", false, call, paged.group);
}

void Program::attend(const PagedCache& paged, int layer, int window, Buffer queries, Buffer out,
                     bool logit_rows, float scale, float growth, int period, float cap,
                     std::optional<Vector> sinks, std::optional<Buffer> turned_queries,
                     bool two_way) {
  require(window > 0 && period > 0 && scale > 0, "a window, period and scale must be positive");
  const Cache cache = use(paged, layer);
  require(turned_queries.has_value() == (cache.turned_dim > 0),
          "a latent cache, and no other, needs turned queries");
  const int heads = query_heads(cache, queries);
  const Attention op{
      .cache = cache,
      .layer = layer,
      .query_heads = heads,
      .window = window,
      .queries = use(queries, queries.shape(1), logit_rows),
      .out = use(out, queries.shape(1), logit_rows),
      .scoring = {scale, growth, period, cap, sinks ? use(*sinks, heads) : nullptr, two_way},
      .turned_queries =
          turned_queries ? use(*turned_queries, heads * cache.turned_dim, logit_rows) : nullptr};
  require_apart(out, paged.memory, queries, sinks, turned_queries);
  const auto call = [op, this](const Position* positions, int rows) {
    op.cache.kernels->attend(device_.pool, op, positions, rows);
  };
  record("attend", logit_rows, call, paged.group);
}

void Program::select(Buffer in, Buffer out) {
  const size_t width = in.shape(1);
  const float* from = use(in, width, false);
  float* to = use(out, width, true);
  require_apart(out, in);
  record("select", true, [=, this](const Position*, int rows) {
    for (int row = 0; row < rows; ++row) {
      std::copy_n(from + logit_row_numbers_[row] * width, width, to + row * width);
    }
  });
}

void Program::read_state_plans(const Ids& numbers, const Ids& starts, const Ids& counts) {
  size_t at = 0;
  const auto next = [&](int least, int most) {
    require(at < numbers.size() && numbers[at] >= least && numbers[at] <= most,
            "a state plan is cut short, or leaves its sequence or the states");
    return numbers[at++];
  };
  state_plans_.clear();
  state_saves_.clear();
  state_saves_.reserve(numbers.size());  // So that they stay where the plans point.
  int first_row = 0;
  for (size_t i = 0; i < starts.size(); first_row += counts[i++]) {
    const int source = next(-1, *state_slots_ - 1), count = next(1, INT32_MAX);
    state_plans_.push_back({first_row, source, state_saves_.data() + state_saves_.size(), count});
    const int end = starts[i] + counts[i];
    for (int save = 1, stop = starts[i]; save <= count; ++save) {
      stop = next(save == count ? end : stop, end);
      state_saves_.push_back({first_row + stop - starts[i], next(0, *state_slots_ - 1)});
    }
  }
  require(at == numbers.size(), "a state plan belongs to no sequence");
}

void Program::place_rows(const Ids& starts, const Ids& counts, const Ids& num_logits,
                         const Ids& table_sizes, size_t table_width) {
  const size_t sequences = starts.size();
  require(counts.size() == sequences && num_logits.size() == sequences &&
              table_sizes.size() == sequences,
          "every sequence needs a start, a count, a number of logits and a table size");
  require(sequences <= kMaxRows, "the step has too many sequences");
  auto& [all, with_logits] = positions_[0];
  all.clear();
  with_logits.clear();
  logit_row_numbers_.clear();
  size_t table = 0;
  for (size_t i = 0; i < sequences; table += table_sizes[i++]) {
    const int64_t start = starts[i], stop = start + counts[i], size = table_sizes[i];
    require(start >= 0 && stop < 1 << 30 && num_logits[i] >= 0 && num_logits[i] <= counts[i],
            "a sequence's positions are out of range");
    require(
        size >= 0 && table + size <= table_width && (!block_size_ || stop <= size * block_size_),
        "a block table is too short");
    require(all.size() + counts[i] <= tokens_.size(), "there are too few tokens");
    for (int position = int(start); position < stop; ++position) {
      const int horizon = details_.empty() ? position : details_[all.size()].horizon;
      require(horizon >= position && (!block_size_ || horizon < size * block_size_),
              "a row's horizon is outside its sequence");
      all.push_back({tables_.data() + table, position, horizon});
      if (position >= stop - num_logits[i]) {
        logit_row_numbers_.push_back(int(all.size()) - 1);
        with_logits.push_back(all.back());
      }
    }
  }
  require(all.size() == tokens_.size() && table == table_width,
          "some tokens or blocks belong to no sequence");
  require(all.size() <= max_rows_[false] && with_logits.size() <= max_rows_[true],
          "the step has more rows than the buffers");
  for (size_t group = 1; group < blocks_.size(); ++group) {
    for (const bool logit_rows : {false, true}) {
      positions_[group][logit_rows] = positions_[0][logit_rows];
      for (Position& position : positions_[group][logit_rows])
        position.table += group * table_width;
    }
  }
}

void Program::find_adapter_runs(const Ids& slots, const Ids& counts, bool logit_rows) {
  constexpr int kRunRows = 12;  // So that a long prompt makes many tasks.
  std::vector<AdapterRun>& runs = adapter_runs_[logit_rows];
  runs.clear();
  for (int i = 0, row = 0; i < int(slots.size()); ++i) {
    for (const int stop = row + counts[i]; row < stop; ++row) {
      const bool joins = row && runs.back().slot == slots[i] && runs.back().rows < kRunRows;
      if (!joins) runs.push_back({row, 0, slots[i]});
      ++runs.back().rows;
    }
  }
}

void Program::run(Indices tokens, Indices starts, Indices counts, Indices num_logits,
                  Indices table_sizes, Array<const int32_t, 2> tables,
                  std::optional<Indices> state_plans,
                  std::optional<Array<const int32_t, 2>> details, std::optional<Indices> adapters) {
  has_run_ = true;
  const nb::gil_scoped_release released;
  const std::lock_guard lock(device_.busy);

  const Ids firsts = copied(starts), lengths = copied(counts), wanted = copied(num_logits);
  const size_t table_width = tables.shape(1);
  tokens_ = copied(tokens);
  tables_ = copied(tables);
  details_.resize(details ? tokens_.size() : 0);
  if (details) {
    require(details->nbytes() == details_.size() * sizeof(RowDetails),
            "each row needs its details");
    if (!details_.empty()) std::memcpy(details_.data(), details->data(), details->nbytes());
  }
  require(all_below(tokens_, vocabulary_), "a token id is outside the vocabulary");
  require(tables.shape(0) == std::max<size_t>(1, blocks_.size()),
          "each group of attention layers needs one row of block tables");
  for (size_t group = 0; group < blocks_.size(); ++group) {
    require(all_below({tables_.data() + group * table_width, table_width}, blocks_[group]),
            "a block id is outside the cache");
  }
  place_rows(firsts, lengths, wanted, copied(table_sizes), table_width);
  if (adapter_slots_ < kMaxSide) {
    const Ids slots = adapters ? copied(*adapters) : Ids(firsts.size());
    require(slots.size() == firsts.size() && all_below(slots, int(adapter_slots_)),
            "each sequence needs one of the adapters' slots");
    find_adapter_runs(slots, lengths, false);
    find_adapter_runs(slots, wanted, true);
  }
  if (state_slots_) {
    require(state_plans.has_value(), "recurrent layers need a state plan for each sequence");
    read_state_plans(copied(*state_plans), firsts, lengths);
  }

  auto before = std::chrono::steady_clock::now();
  for (const Call& call : calls_) {
    const std::vector<Position>& positions = positions_[call.group][call.logit_rows];
    if (positions.empty()) continue;
    call.run(positions.data(), int(positions.size()));
    const auto now = std::chrono::steady_clock::now();
    *call.seconds += std::chrono::duration<double>(now - before).count();
    before = now;
  }
}

}  // namespace reprise
