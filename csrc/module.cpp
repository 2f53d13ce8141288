// The Python bindings. _native.pyi declares them for type checkers.
#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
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

  nb::enum_<Precision>(module, "Precision")
      .value("float32", Precision::kFloat32)
      .value("half", Precision::kHalf)
      .value("int8", Precision::kInt8);

  nb::enum_<Activation>(module, "Activation")
      .value("silu", Activation::kSilu)
      .value("gelu", Activation::kGelu)
      .value("sigmoid", Activation::kSigmoid);

  nb::class_<DeltaShape>(module, "DeltaShape").def(nb::init<int, int, int, int, int>());

  nb::class_<Device>(module, "Device")
      .def(nb::init<const std::string&, Precision, int>())
      .def("block_bytes", &Device::block_bytes)
      .def("spin", &Device::spin, nb::call_guard<nb::gil_scoped_release>())
      .def("read", &Device::read, nb::call_guard<nb::gil_scoped_release>());

  nb::class_<PackedMatrix>(module, "Matrix")
      .def(nb::init<Device&, const std::vector<Source>&, const Gain&, bool, const Allocate&>(),
           "device"_a, "sources"_a, "bias"_a.none(), "gated"_a, "allocate"_a)
      .def_prop_ro("inputs", [](const PackedMatrix& packed) { return packed.matrix.inputs; })
      .def_prop_ro("outputs", [](const PackedMatrix& packed) { return packed.matrix.outputs; });

  // Writable arrays are never converted: the kernels would write to a temporary copy.
  nb::class_<PagedCache>(module, "Cache")
      .def(nb::init<const Device&, Memory, int, int, int, int>(), "device"_a,
           "memory"_a.noconvert(), "block_size"_a, "layers"_a, "heads"_a, "head_dim"_a);

  nb::class_<States>(module, "States")
      .def(nb::init<Memory, int, DeltaShape>(), "memory"_a.noconvert(), "layers"_a, "shape"_a)
      .def_static("slot_bytes", &States::slot_bytes);

  nb::class_<Program>(module, "Program")
      .def(nb::init<Device&>(), nb::keep_alive<1, 2>())
      .def("embed", &Program::embed, "table"_a, "out"_a.noconvert())
      .def("angles", &Program::angles, "frequencies"_a, "out"_a.noconvert())
      .def("linear", &Program::linear, "matrix"_a, "x"_a.noconvert(), "gain"_a.none(), "epsilon"_a,
           "residual"_a.noconvert().none(), "out"_a.noconvert(), "scored"_a,
           "activation"_a = Activation::kSilu)
      .def("combine", &Program::combine, "x"_a.noconvert(), "gain"_a.none(), "epsilon"_a,
           "gate"_a.noconvert().none(), "activation"_a, "residual"_a.noconvert().none(), "scale"_a,
           "cap"_a, "out"_a.noconvert(), "scored"_a)
      .def("experts", &Program::experts, "gate_ups"_a, "downs"_a, "scales"_a, "chosen"_a,
           "renormalize"_a, "activation"_a, "x"_a.noconvert(), "gain"_a.none(), "epsilon"_a,
           "scores"_a.noconvert(), "residual"_a.noconvert().none(), "out"_a.noconvert(), "scored"_a)
      .def("recur", &Program::recur, "states"_a, "layer"_a, "x"_a.noconvert(), "filter"_a,
           "rates"_a, "step_bias"_a, "gain"_a, "epsilon"_a, "out"_a.noconvert())
      .def("rotate", &Program::rotate, "queries"_a.noconvert(), "angles"_a.noconvert(),
           "gain"_a.none(), "epsilon"_a, "out"_a.noconvert(), "scored"_a)
      .def("store", &Program::store, "cache"_a, "layer"_a, "qkv"_a.noconvert(),
           "angles"_a.noconvert(), "query_gain"_a.none(), "key_gain"_a.none(), "epsilon"_a,
           "out"_a.noconvert(), "value_gain"_a = nb::none())
      .def("attend", &Program::attend, "cache"_a, "layer"_a, "window"_a, "queries"_a.noconvert(),
           "out"_a.noconvert(), "scored"_a)
      .def("select", &Program::select, "x"_a.noconvert(), "out"_a.noconvert())
      .def("run", &Program::run, "tokens"_a, "starts"_a, "counts"_a, "scored"_a, "table_sizes"_a,
           "tables"_a, "routes"_a = nb::none())
      .def_ro("seconds", &Program::seconds);
}
