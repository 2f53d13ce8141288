// A recorded list of kernel calls, run in one go without the GIL.
#pragma once

#include <map>

#include "device.h"
#include "experts.h"

namespace reprise {

using Buffer = Array<float, 2>;
using Vector = Array<const float, 1>;
using Gain = std::optional<Vector>;
using Indices = Array<const int32_t, 1>;
// The memory of an `AdapterPart`, as [slot][byte], and its number of outputs.
using AdapterSlots = std::pair<Array<const uint8_t, 2>, size_t>;

// A step has a row for each token. A call works on all of them or, with `logit_rows`, on just those
// whose logits are wanted. Calls keep their arguments alive, and no call writes over its own
// inputs. All calls are recorded before the first step.
class Program {
 public:
  explicit Program(Device& device) : device_(device) {}

  void embed(const PackedMatrix& table, Buffer out);
  // A row that is fed takes its own row of `features`, from the column `first` on. Any other takes
  // that of `in`, or zeros.
  void feed(std::optional<Buffer> in, Buffer features, size_t first, Buffer out);
  // The cosines and sines of the frequencies that are not zero are times the magnitude. With
  // `axes`, each frequency follows that axis of a row's place, and not its position.
  void angles(Array<const float, 1> frequencies, Buffer out, float magnitude,
              std::optional<Indices> axes);
  // Each of the parts gives the next of the outputs and, `by_head`, reads the next of the inputs.
  void linear(const std::vector<const PackedMatrix*>& parts, Buffer in, Gain gain, float epsilon,
              std::optional<Buffer> residual, Buffer out, bool logit_rows, Activation activation,
              bool by_head);
  // Each of the parts adds to the next of the residual's columns. Slots may change between steps.
  void adapt(const std::vector<AdapterSlots>& parts, bool is_float32, Buffer in, Gain gain,
             float epsilon, Buffer residual, Buffer out, bool logit_rows);
  void join(std::vector<Buffer> parts, Buffer out, bool logit_rows);
  void combine(Buffer in, Gain gain, float epsilon, std::optional<Buffer> gate,
               Activation activation, std::optional<Buffer> residual, float scale, float cap,
               Buffer out, bool logit_rows);
  void layer_norm(Buffer in, Vector gain, Vector bias, float epsilon, Buffer out);
  void gelu(Buffer in, bool exact, Buffer out);
  void clamp(Buffer in, float low, float high, Buffer out);
  void top_k(Buffer scores, Buffer out, bool logit_rows, std::optional<Vector> biases, int groups,
             int kept_groups, int group_by);
  void weigh(Buffer scores, Buffer columns, bool by_sigmoid, bool renormalize, Vector scales,
             Buffer out, bool logit_rows);
  void experts(const std::vector<const PackedMatrix*>& gate_ups,
               const std::vector<const PackedMatrix*>& downs, Activation activation, Buffer in,
               Gain gain, float epsilon, Buffer chosen, Buffer weights,
               std::optional<Buffer> residual, Buffer out, bool logit_rows,
               const std::vector<std::optional<const PackedMatrix*>>& ups);
  void recur(const States& states, int layer, Buffer in, Vector filter, Vector rates,
             Vector step_bias, Vector gain, float epsilon, Buffer out);
  void store(const PagedCache& cache, int layer, Buffer qkv, Buffer angles, Gain query_gain,
             Gain key_gain, float epsilon, Buffer out, Gain value_gain);
  void rotate(Buffer queries, Buffer angles, Gain gain, float epsilon, Buffer out, bool logit_rows);
  void store_latent(const PagedCache& cache, int layer, Buffer keys, Buffer angles, Gain gain,
                    float epsilon);
  void attend(const PagedCache& cache, int layer, int window, Buffer queries, Buffer out,
              bool logit_rows, float scale, float growth, int period, float cap,
              std::optional<Vector> sinks, std::optional<Buffer> turned_queries, bool two_way);
  void select(Buffer in, Buffer out);

  // Sequence i brings `counts[i]` tokens from position `starts[i]` on, and wants logits for the
  // last `num_logits[i]` of them. `tables` has a row for each group of attention layers, in which
  // the sequence's block table is the next `table_sizes[i]` entries. With recurrent layers,
  // `state_plans` has for each sequence the slot to start from, a number of saves, and for each
  // save the position to stop before and a slot. `details` has a `RowDetails` for each row, unless
  // all are text in sequences without pictures. `adapters` has each sequence's slot, by default 0.
  void run(Indices tokens, Indices starts, Indices counts, Indices num_logits, Indices table_sizes,
           Array<const int32_t, 2> tables, std::optional<Indices> state_plans,
           std::optional<Array<const int32_t, 2>> details, std::optional<Indices> adapters);

  // The time spent in each kind of call so far.
  std::map<std::string, double> seconds;

 private:
  struct Call {
    double* seconds;
    bool logit_rows;
    int group;  // Whose block table its rows need.
    std::function<void(const Position*, int rows)> run;
  };

  struct RowDetails {
    int32_t is_fed, horizon, place[3];
  };

  using Ids = std::vector<int32_t>;

  // With these bounds, a kernel's count of tasks or of queries fits an int.
  static constexpr size_t kMaxRows = 1 << 20, kMaxQueryHeads = 1 << 10;
  static constexpr size_t kMaxValues = size_t{1} << 35;  // Of one buffer, in one step.

  template <class Kept>
  void keep(const Kept& array);
  void record(const char* kind, bool logit_rows, decltype(Call::run) run, int group = 0);
  // Records `body(from, to, width)` for each row.
  template <class Body>
  void map_rows(Buffer& in, Buffer& out, Body body);
  float* use(Buffer& buffer, size_t width, bool logit_rows);
  Norm use(const Gain& gain, size_t width, float epsilon);
  const float* use(const Vector& vector, size_t size);
  Matrix use(const PackedMatrix& matrix);
  Cache use(const PagedCache& cache, int layer);
  int query_heads(const Cache& cache, const Buffer& queries) const;
  void read_state_plans(const Ids& numbers, const Ids& starts, const Ids& counts);
  void find_adapter_runs(const Ids& slots, const Ids& counts, bool logit_rows);
  void place_rows(const Ids& starts, const Ids& counts, const Ids& num_logits,
                  const Ids& table_sizes, size_t table_width);

  Device& device_;
  std::vector<Call> calls_;
  std::vector<nb::ndarray<nb::ro>> kept_;
  std::vector<std::byte> scratch_;
  std::vector<float> convolved_;
  GroupedProduct grouped_product_;
  bool has_run_ = false;  // Guarded by the GIL.

  // What the recorded calls allow a step to be. The pairs are indexed by `logit_rows`.
  size_t max_rows_[2] = {kMaxRows, kMaxRows};
  int vocabulary_ = INT32_MAX, block_size_ = 0;
  std::vector<int> blocks_;  // By group.
  std::optional<int> state_slots_;
  size_t adapter_slots_ = kMaxSide;

  // The step being run.
  Ids tokens_, tables_, logit_row_numbers_;
  std::vector<RowDetails> details_;
  std::vector<Position> positions_[kMaxGroups][2];
  std::vector<AdapterRun> adapter_runs_[2];
  std::vector<StatePlan> state_plans_;
  std::vector<StateSave> state_saves_;
};

}  // namespace reprise
