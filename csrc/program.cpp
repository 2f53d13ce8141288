#include "program.h"

#include <algorithm>
#include <chrono>
#include <cmath>

namespace reprise {
namespace {

// Calls `body(row)` for each row, a few rows to a task.
template <class Body>
void for_each_row(Pool& pool, int rows, const Body& body) {
  constexpr int kTaskRows = 16;
  pool.run((rows + kTaskRows - 1) / kTaskRows, [&](int task) {
    for (int row = task * kTaskRows; row < std::min(rows, (task + 1) * kTaskRows); ++row) {
      body(size_t(row));
    }
  });
}

bool all_below(const std::vector<int32_t>& ids, int limit) {
  return std::all_of(ids.begin(), ids.end(), [&](int32_t id) { return id >= 0 && id < limit; });
}

// Another thread could change an array between its check and its use.
std::vector<int32_t> copied(const Indices& ids) {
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

void Program::record(const char* kind, bool scored, decltype(Call::run) run) {
  calls_.push_back({&seconds[kind], scored, std::move(run)});
}

float* Program::use(Buffer& buffer, size_t width, bool scored) {
  require(buffer.shape(1) == width, "a buffer has the wrong width");
  require(width > 0 && width < kMaxSide, "a buffer is empty or too wide");
  keep(buffer);
  max_rows_[scored] = std::min({max_rows_[scored], buffer.shape(0), kMaxValues / width});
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
  require(matrix.kernels == &device_.kernels, "the matrix was packed for other kernels");
  keep(matrix.memory);
  return matrix.matrix;
}

Cache Program::use(const PagedCache& paged, int layer) {
  const Cache& cache = paged.cache;
  require(paged.kernels == &device_.kernels, "the cache was laid out for other kernels");
  require(layer >= 0 && layer < cache.layers, "the cache has no such layer");
  require(!block_size_ || block_size_ == cache.block_size, "a program has one block size");
  keep(paged.memory);
  block_size_ = cache.block_size;
  blocks_ = std::min(blocks_, cache.blocks);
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
  record("embed", false, [=, this](const Place*, int rows) {
    for_each_row(device_.pool, rows, [&](size_t row) {
      device_.kernels.unpack(matrix, tokens_[row], to + row * matrix.inputs);
    });
  });
}

void Program::angles(Array<const float, 1> frequencies, Buffer out) {
  const size_t half = frequencies.size();
  const float* from = use(frequencies, half);
  float* to = use(out, 2 * half, false);
  require_apart(out, frequencies);
  record("angles", false, [=, this](const Place* places, int rows) {
    for_each_row(device_.pool, rows, [&](size_t row) {
      for (size_t i = 0; i < half; ++i) {
        // The product is rounded to float32, as it was when the models were trained.
        const double angle = float(places[row].position) * from[i];
        to[2 * half * row + i] = float(std::cos(angle));
        to[2 * half * row + half + i] = float(std::sin(angle));
      }
    });
  });
}

void Program::linear(const PackedMatrix& packed, Buffer in, Gain gain, float epsilon,
                     std::optional<Buffer> residual, Buffer out, bool scored,
                     Activation activation) {
  const Matrix matrix = use(packed);
  Linear op{.matrix = matrix,
            .norm = use(gain, matrix.inputs, epsilon),
            .in = use(in, matrix.inputs, scored),
            .residual = residual ? use(*residual, matrix.outputs, scored) : nullptr,
            .out = use(out, matrix.outputs, scored),
            .scratch = nullptr,
            .activation = activation};
  require_apart(out, packed.memory, in, gain, residual);
  record("linear", scored, [op, this](const Place*, int rows) mutable {
    scratch_.resize(std::max(scratch_.size(), device_.kernels.scratch_bytes(op.matrix, rows)));
    op.scratch = scratch_.data();
    device_.kernels.linear(device_.pool, op, rows);
  });
}

void Program::combine(Buffer in, Gain gain, float epsilon, std::optional<Buffer> gate,
                      Activation activation, std::optional<Buffer> residual, float scale, float cap,
                      Buffer out, bool scored) {
  const int width = int(in.shape(1)), gate_width = gate && gate->shape(1) == 1 ? 1 : width;
  const Combine op{.in = use(in, width, scored),
                   .gate = gate ? use(*gate, gate_width, scored) : nullptr,
                   .residual = residual ? use(*residual, width, scored) : nullptr,
                   .out = use(out, width, scored),
                   .width = width,
                   .gate_width = gate_width,
                   .norm = use(gain, width, epsilon),
                   .activation = activation,
                   .scale = scale,
                   .cap = cap};
  require_apart(out, in, gain, gate, residual);
  record("combine", scored,
         [op, this](const Place*, int rows) { device_.kernels.combine(device_.pool, op, rows); });
}

void Program::experts(const std::vector<const PackedMatrix*>& gate_ups,
                      const std::vector<const PackedMatrix*>& downs, Vector scales, int chosen,
                      bool renormalize, Activation activation, Buffer in, Gain gain, float epsilon,
                      Buffer scores, std::optional<Buffer> residual, Buffer out, bool scored) {
  const size_t count = scales.size(), width = in.shape(1);
  require(gate_ups.size() == count && downs.size() == count,
          "each expert needs two matrices and a scale");
  require(chosen > 0 && size_t(chosen) <= count, "a row must choose from one to all the experts");
  Mixture op{.experts = {},
             .chosen = chosen,
             .renormalize = renormalize,
             .activation = activation,
             .norm = use(gain, width, epsilon),
             .in = use(in, width, scored),
             .scores = use(scores, count, scored),
             .residual = residual ? use(*residual, width, scored) : nullptr,
             .out = use(out, width, scored)};
  const float* weights = use(scales, count);
  for (size_t i = 0; i < count; ++i) {
    require(gate_ups[i] && downs[i], "an expert lacks a matrix");
    const Matrix up = use(*gate_ups[i]), down = use(*downs[i]);
    require(
        size_t(up.inputs) == width && up.outputs == down.inputs && size_t(down.outputs) == width,
        "an expert's matrices do not fit together");
    op.experts.push_back({up, down, weights[i]});
  }
  require_apart(out, in, gain, scores, residual);
  record("experts", scored, [op, this](const Place*, int rows) {
    mixer_.run(device_.kernels, device_.pool, op, rows);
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
  record("recur", false, [op, channels, this](const Place*, int rows) mutable {
    convolved_.resize(std::max(convolved_.size(), rows * channels));
    op.scratch = convolved_.data();
    device_.kernels.recur(device_.pool, op, routes_.data(), int(routes_.size()));
  });
}

void Program::rotate(Buffer queries, Buffer angles, Gain gain, float epsilon, Buffer out,
                     bool scored) {
  const size_t dim = angles.shape(1), width = queries.shape(1);
  require(dim > 0 && dim <= kMaxHeadDim && dim % 2 == 0 && width % dim == 0,
          "the queries must be whole heads, of an even size up to 512");
  const Store op{.cache = {nullptr, 0, kPageTokens, 0, 0, int(dim)},
                 .layer = 0,
                 .query_heads = int(width / dim),
                 .query_norm = use(gain, dim, epsilon),
                 .key_norm = {},
                 .qkv = use(queries, width, scored),
                 .angles = use(angles, dim, scored),
                 .queries = use(out, width, scored)};
  require_apart(out, queries, angles, gain);
  record("store", scored, [op, this](const Place* places, int rows) {
    device_.kernels.store(device_.pool, op, places, rows);
  });
}

void Program::store(const PagedCache& paged, int layer, Buffer qkv, Buffer angles, Gain query_gain,
                    Gain key_gain, float epsilon, Buffer out, Gain value_gain) {
  const Cache cache = use(paged, layer);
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
  record("store", false, [op, this](const Place* places, int rows) {
    device_.kernels.store(device_.pool, op, places, rows);
  });
}

void Program::attend(const PagedCache& paged, int layer, int window, Buffer queries, Buffer out,
                     bool scored) {
  require(window > 0, "the window must be positive");
  const Cache cache = use(paged, layer);
  const Attention op{.cache = cache,
                     .layer = layer,
                     .query_heads = query_heads(cache, queries),
                     .window = window,
                     .queries = use(queries, queries.shape(1), scored),
                     .out = use(out, queries.shape(1), scored)};
  require_apart(out, paged.memory, queries);
  record("attend", scored, [op, this](const Place* places, int rows) {
    device_.kernels.attend(device_.pool, op, places, rows);
  });
}

void Program::select(Buffer in, Buffer out) {
  const size_t width = in.shape(1);
  const float* from = use(in, width, false);
  float* to = use(out, width, true);
  require_apart(out, in);
  record("select", true, [=, this](const Place*, int rows) {
    for (int row = 0; row < rows; ++row) {
      std::copy_n(from + scored_rows_[row] * width, width, to + row * width);
    }
  });
}

void Program::read_routes(const Ids& routes, const Ids& starts, const Ids& counts) {
  size_t at = 0;
  const auto next = [&](int least, int most) {
    require(at < routes.size() && routes[at] >= least && routes[at] <= most,
            "a route is cut short, or leaves its sequence or the states");
    return routes[at++];
  };
  routes_.clear();
  legs_.clear();
  legs_.reserve(routes.size());  // So that they stay where the routes point.
  int first_row = 0;
  for (size_t i = 0; i < starts.size(); first_row += counts[i++]) {
    const int source = next(-1, *state_slots_ - 1), count = next(1, INT32_MAX);
    routes_.push_back({first_row, source, legs_.data() + legs_.size(), count});
    const int end = starts[i] + counts[i];
    for (int leg = 1, stop = starts[i]; leg <= count; ++leg) {
      stop = next(leg == count ? end : stop, end);
      legs_.push_back({first_row + stop - starts[i], next(0, *state_slots_ - 1)});
    }
  }
  require(at == routes.size(), "a route belongs to no sequence");
}

void Program::place_rows(const Ids& starts, const Ids& counts, const Ids& scored,
                         const Ids& table_sizes) {
  const size_t sequences = starts.size();
  require(
      counts.size() == sequences && scored.size() == sequences && table_sizes.size() == sequences,
      "every sequence needs a start, a count, a scored count and a table size");
  require(sequences <= kMaxRows, "the step has too many sequences");
  scored_rows_.clear();
  for (auto& places : places_) places.clear();
  size_t table = 0;
  for (size_t i = 0; i < sequences; table += table_sizes[i++]) {
    const int64_t start = starts[i], stop = start + counts[i], size = table_sizes[i];
    require(start >= 0 && stop < 1 << 30 && scored[i] >= 0 && scored[i] <= counts[i],
            "a sequence's positions are out of range");
    require(
        size >= 0 && table + size <= tables_.size() && (!block_size_ || stop <= size * block_size_),
        "a block table is too short");
    require(places_[false].size() + counts[i] <= tokens_.size(), "there are too few tokens");
    for (int position = int(start); position < stop; ++position) {
      const Place place{tables_.data() + table, position};
      if (position >= stop - scored[i]) {
        scored_rows_.push_back(int(places_[false].size()));
        places_[true].push_back(place);
      }
      places_[false].push_back(place);
    }
  }
  require(places_[false].size() == tokens_.size() && table == tables_.size(),
          "some tokens or blocks belong to no sequence");
  require(places_[false].size() <= max_rows_[false] && places_[true].size() <= max_rows_[true],
          "the step has more rows than the buffers");
}

void Program::run(Indices tokens, Indices starts, Indices counts, Indices scored,
                  Indices table_sizes, Indices tables, std::optional<Indices> routes) {
  has_run_ = true;
  const nb::gil_scoped_release released;
  const std::lock_guard lock(device_.busy);

  const Ids firsts = copied(starts), lengths = copied(counts);
  tokens_ = copied(tokens);
  tables_ = copied(tables);
  require(all_below(tokens_, vocabulary_), "a token id is outside the vocabulary");
  require(all_below(tables_, blocks_), "a block id is outside the cache");
  place_rows(firsts, lengths, copied(scored), copied(table_sizes));
  if (state_slots_) {
    require(routes.has_value(), "recurrent layers need routes");
    read_routes(copied(*routes), firsts, lengths);
  }

  auto before = std::chrono::steady_clock::now();
  for (const Call& call : calls_) {
    const std::vector<Place>& places = places_[call.scored];
    if (places.empty()) continue;
    call.run(places.data(), int(places.size()));
    const auto now = std::chrono::steady_clock::now();
    *call.seconds += std::chrono::duration<double>(now - before).count();
    before = now;
  }
}

}  // namespace reprise
