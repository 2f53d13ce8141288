// The Python bindings. `make lint` writes their types out as _native.pyi.
#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "dispatch.h"
#include "program.h"

using namespace reprise;
using namespace nb::literals;

NB_MODULE(_native, module) {
  // Daemon threads may still hold an engine when the interpreter exits.
  nb::set_leak_warnings(false);

  module.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const InstructionSet& set : supported_instruction_sets()) names.push_back(set.name);
    return names;
  });

  nb::enum_<MatrixFormat>(module, "MatrixFormat")
      .value("float32", MatrixFormat::kFloat32)
      .value("half", MatrixFormat::kHalf)
      .value("int8", MatrixFormat::kInt8);

  nb::enum_<KvFormat>(module, "KvFormat")
      .value("float32", KvFormat::kFloat32)
      .value("half", KvFormat::kHalf)
      .value("int8", KvFormat::kInt8);

  nb::enum_<Encoding>(module, "Encoding")
      .value("float32", Encoding::kFloat32)
      .value("float16", Encoding::kFloat16)
      .value("bfloat16", Encoding::kBFloat16)
      .value("int8", Encoding::kInt8)
      .value("exponent", Encoding::kExponent);

  nb::enum_<Coding>(module, "Coding")
      .value("unsigned", Coding::kUnsigned)
      .value("signed", Coding::kSigned)
      .value("table", Coding::kTable)
      .value("e4m3", Coding::kE4M3);

  nb::enum_<Activation>(module, "Activation")
      .value("silu", Activation::kSilu)
      .value("gelu", Activation::kGelu)
      .value("sigmoid", Activation::kSigmoid)
      .value("clamped_silu", Activation::kClampedSilu);

  nb::class_<DeltaShape>(module, "DeltaShape").def(nb::init<int, int, int, int, int>());

  nb::class_<Device>(module, "Device")
      .def(nb::init<const std::string&, int>())
      .def("block_bytes", &Device::block_bytes, "format"_a, "block_size"_a, "layers"_a, "heads"_a,
           "head_dim"_a, "turned_dim"_a = 0)
      .def_prop_rw(
          "rehearsal", [](Device& device) { return device.pool.rehearsal; },
          [](Device& device, decltype(ThreadPool::rehearsal) jobs) {
            const std::lock_guard lock(device.busy);
            device.pool.rehearsal = jobs;
          },
          nb::for_setter(nb::arg().none()))
      .def("spin", &Device::spin, nb::call_guard<nb::gil_scoped_release>())
      .def("read", &Device::read, nb::call_guard<nb::gil_scoped_release>());

  nb::class_<QuantizedSource>(module, "Codes")
      .def(nb::init<std::vector<Field>, std::vector<Factor>, const std::vector<Factor>&>(),
           "fields"_a, "scales"_a, "offsets"_a);

  nb::class_<PackedMatrix>(module, "Matrix")
      .def(nb::init<Device&, MatrixFormat, const std::vector<Source>&, const Bias&, bool,
                    const Allocate&>(),
           "device"_a, "format"_a, "sources"_a, "bias"_a.none(), "gated"_a, "allocate"_a)
      .def(nb::init<Device&, Coding, int, const std::vector<int8_t>&, const std::optional<Indices>&,
                    const std::vector<QuantizedSource>&, const Bias&, bool, const Allocate&>(),
           "device"_a, "coding"_a, "zero"_a, "table"_a, "order"_a.none(), "sources"_a,
           "bias"_a.none(), "gated"_a, "allocate"_a)
      .def_prop_ro("inputs", [](const PackedMatrix& packed) { return packed.matrix.inputs; })
      .def_prop_ro("outputs", [](const PackedMatrix& packed) { return packed.matrix.outputs; });

  // Writable arrays are never converted: the kernels would write to a temporary copy.
  nb::class_<PagedCache>(module, "Cache")
      .def(nb::init<const Device&, KvFormat, Memory, int, int, int, int, int, int>(), "device"_a,
           "format"_a, "memory"_a.noconvert(), "group"_a, "block_size"_a, "layers"_a, "heads"_a,
           "head_dim"_a, "turned_dim"_a = 0);

  nb::class_<States>(module, "States")
      .def(nb::init<Memory, int, DeltaShape>(), "memory"_a.noconvert(), "layers"_a, "shape"_a)
      .def_static("slot_bytes", &States::slot_bytes);

  nb::class_<Program>(module, "Program")
      .def(nb::init<Device&>(), nb::keep_alive<1, 2>())
      .def("embed", &Program::embed, "table"_a, "out"_a.noconvert())
      .def("angles", &Program::angles, "frequencies"_a, "out"_a.noconvert(), "magnitude"_a = 1.0,
           "axes"_a = nb::none())
      .def("feed", &Program::feed, "x"_a.noconvert().none(), "features"_a.noconvert(), "first"_a,
           "out"_a.noconvert())
      .def("layer_norm", &Program::layer_norm, "x"_a.noconvert(), "gain"_a, "bias"_a, "epsilon"_a,
           "out"_a.noconvert())
      .def("gelu", &Program::gelu, "x"_a.noconvert(), "exact"_a, "out"_a.noconvert())
      .def("clamp", &Program::clamp, "x"_a.noconvert(), "low"_a, "high"_a, "out"_a.noconvert())
      .def("linear", &Program::linear, "parts"_a, "x"_a.noconvert(), "gain"_a.none(), "epsilon"_a,
           "residual"_a.noconvert().none(), "out"_a.noconvert(), "logit_rows"_a,
           "activation"_a = Activation::kSilu, "by_head"_a = false)
      .def("adapt", &Program::adapt, "parts"_a.noconvert(), "is_float32"_a, "x"_a.noconvert(),
           "gain"_a.none(), "epsilon"_a, "residual"_a.noconvert(), "out"_a.noconvert(),
           "logit_rows"_a)
      .def("join", &Program::join, "parts"_a.noconvert(), "out"_a.noconvert(), "logit_rows"_a)
      .def("combine", &Program::combine, "x"_a.noconvert(), "gain"_a.none(), "epsilon"_a,
           "gate"_a.noconvert().none(), "activation"_a, "residual"_a.noconvert().none(), "scale"_a,
           "cap"_a, "out"_a.noconvert(), "logit_rows"_a)
      .def("top_k", &Program::top_k, "scores"_a.noconvert(), "out"_a.noconvert(), "logit_rows"_a,
           "biases"_a = nb::none(), "groups"_a = 1, "kept_groups"_a = 1, "group_by"_a = 1)
      .def("weigh", &Program::weigh, "scores"_a.noconvert(), "columns"_a.noconvert(),
           "by_sigmoid"_a, "renormalize"_a, "scales"_a, "out"_a.noconvert(), "logit_rows"_a)
      .def("experts", &Program::experts, "gate_ups"_a, "downs"_a, "activation"_a, "x"_a.noconvert(),
           "gain"_a.none(), "epsilon"_a, "chosen"_a.noconvert(), "weights"_a.noconvert(),
           "residual"_a.noconvert().none(), "out"_a.noconvert(), "logit_rows"_a,
           "ups"_a = nb::tuple())
      .def("recur", &Program::recur, "states"_a, "layer"_a, "x"_a.noconvert(), "filter"_a,
           "rates"_a, "step_bias"_a, "gain"_a, "epsilon"_a, "out"_a.noconvert())
      .def("rotate", &Program::rotate, "queries"_a.noconvert(), "angles"_a.noconvert(),
           "gain"_a.none(), "epsilon"_a, "out"_a.noconvert(), "logit_rows"_a)
      .def("store", &Program::store, "cache"_a, "layer"_a, "qkv"_a.noconvert(),
           "angles"_a.noconvert(), "query_gain"_a.none(), "key_gain"_a.none(), "epsilon"_a,
           "out"_a.noconvert(), "value_gain"_a = nb::none())
      .def("store_latent", &Program::store_latent, "cache"_a, "layer"_a, "keys"_a.noconvert(),
           "angles"_a.noconvert(), "gain"_a.none(), "epsilon"_a)
      .def("attend", &Program::attend, "cache"_a, "layer"_a, "window"_a, "queries"_a.noconvert(),
           "out"_a.noconvert(), "logit_rows"_a, "scale"_a = 1.0, "growth"_a = 0.0, "period"_a = 1,
           "cap"_a = 0.0, "sinks"_a = nb::none(), "turned_queries"_a.noconvert() = nb::none(),
           "two_way"_a = false)
      .def("select", &Program::select, "x"_a.noconvert(), "out"_a.noconvert())
      .def("run", &Program::run, "tokens"_a, "starts"_a, "counts"_a, "num_logits"_a,
           "table_sizes"_a, "tables"_a, "state_plans"_a = nb::none(), "details"_a = nb::none(),
           "adapters"_a = nb::none())
      .def_ro("seconds", &Program::seconds);
}
