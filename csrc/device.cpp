#include "device.h"

#include <atomic>
#include <stdexcept>

#include "dispatch.h"

namespace reprise {
namespace {

constexpr int kMaxThreads = 4096;

const Kernels& find_kernels(const std::string& name) {
  for (const InstructionSet& set : supported_instruction_sets()) {
    if (set.name == name) return set.kernels();
  }
  throw std::invalid_argument("this processor has no instruction set named " + name);
}

int checked(int threads) {
  require(threads > 0 && threads <= kMaxThreads, "a device needs from 1 to 4096 threads");
  return threads;
}

size_t inputs_of(const Source& source) {
  const size_t bytes = source.second.shape(1), each = source.first == Encoding::kFloat32 ? 4 : 2;
  require(bytes % each == 0, "a row of weights ends within a number");
  return bytes / each;
}

std::byte* start_of(const Memory& memory) {
  return aligned(reinterpret_cast<std::byte*>(memory.data()), 64);
}

}  // namespace

void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

Device::Device(const std::string& instruction_set, int threads)
    : kernels(find_kernels(instruction_set)), pool(checked(threads)) {}

size_t Device::block_bytes(KvFormat format, int block_size, int layers, int heads,
                           int head_dim) const {
  require(block_size > 0 && block_size % kPageTokens == 0, "block size must be a multiple of 16");
  require(layers > 0 && heads > 0, "a cache needs a layer and a head");
  require(head_dim > 0 && head_dim <= kMaxHeadDim && head_dim % 2 == 0,
          "head_dim must be even and at most 512");
  require(size_t(heads) * head_dim < kMaxSide && double(block_size) * layers * heads < 1e12,
          "the block is too large");
  return kernels.kv(format).block_bytes({nullptr, nullptr, 0, block_size, layers, heads, head_dim});
}

int64_t Device::spin(MatrixFormat format, int rounds) {
  std::atomic<int64_t> done = 0;
  const std::lock_guard lock(busy);
  pool.run(16 * pool.threads(), [&](int) { done += kernels.matrix(format).spin(rounds); });
  return done;
}

void Device::read(const Memory& memory) {
  const int tasks = 15 * pool.threads();
  const size_t each = memory.size() / tasks;
  const std::byte* bytes = start_of(memory);
  const std::lock_guard lock(busy);
  pool.run(tasks, [&](int task) { kernels.read(bytes + task * each, each); });
}

PackedMatrix::PackedMatrix(Device& device, MatrixFormat format, const std::vector<Source>& sources,
                           const std::optional<Array<const float, 1>>& bias, bool gated,
                           const Allocate& allocate) {
  const size_t inputs = sources.empty() ? 0 : inputs_of(sources[0]);
  std::vector<WeightRow> rows;
  for (const Source& source : sources) {
    const auto& [encoding, data] = source;
    require(inputs_of(source) == inputs, "stacked weights must have the same inputs");
    require(rows.size() + data.shape(0) < kMaxSide && inputs < kMaxSide, "the matrix is too large");
    for (size_t i = 0; i < data.shape(0); ++i) {
      rows.push_back({data.data() + i * data.shape(1), encoding, 0});
    }
  }
  require(!rows.empty() && inputs > 0, "a matrix cannot be empty");
  require(!gated || rows.size() % 2 == 0, "a gated matrix needs as many ups as gates");
  require(!bias || bias->size() == rows.size(), "the bias must have one value for each row");
  for (size_t i = 0; bias && i < rows.size(); ++i) rows[i].bias = aligned(bias->data())[i];

  const MatrixKernels& kernels = device.kernels.matrix(format);
  matrix = {&kernels, nullptr, int(inputs), int(rows.size()) / (gated ? 2 : 1), gated};
  const size_t bytes = kernels.bytes(matrix);
  memory = allocate(bytes);
  require(memory.size() >= bytes, "the allocator gave too little memory");
  matrix.panels = start_of(memory);

  const nb::gil_scoped_release released;
  const std::lock_guard lock(device.busy);
  kernels.pack(device.pool, matrix, rows.data());
}

PagedCache::PagedCache(const Device& device, KvFormat format, Memory memory, int group,
                       int block_size, int layers, int heads, int head_dim)
    : group(group), memory(memory) {
  const size_t blocks =
      memory.size() / device.block_bytes(format, block_size, layers, heads, head_dim);
  require(blocks <= INT32_MAX, "the cache has too many blocks");
  require(group >= 0 && group < kMaxGroups, "a cache's group must be from 0 to 15");
  const KvKernels* kernels = &device.kernels.kv(format);
  cache = {kernels, start_of(memory), int(blocks), block_size, layers, heads, head_dim};
}

size_t States::slot_bytes(int layers, DeltaShape shape) {
  const auto [key_heads, value_heads, key_dim, value_dim, taps] = shape;
  for (const int size : {layers, key_heads, value_heads, key_dim, value_dim, taps}) {
    require(size > 0 && size <= kMaxHeadDim,
            "each size of a recurrent state must be from 1 to 512");
  }
  require(value_heads % key_heads == 0, "each key head must serve a whole number of value heads");
  const size_t columns = (value_dim + kStripColumns - 1) / kStripColumns * kStripColumns;
  const size_t channels = 2 * key_heads * key_dim + value_heads * value_dim;
  const size_t bytes = (columns * key_dim * value_heads + (taps - 1) * channels) * sizeof(float);
  return (bytes + 63) / 64 * 64 * layers;
}

States::States(Memory memory, int layers, DeltaShape shape)
    : shape(shape), layers(layers), memory(memory) {
  start_of(memory);
  slots = int(std::min<size_t>(INT32_MAX, memory.size() / slot_bytes(layers, shape)));
}

}  // namespace reprise
