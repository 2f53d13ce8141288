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

  nb::class_<Program>(module, "Program")
      .def(nb::init<Device&>(), nb::keep_alive<1, 2>())
      .def("embed", &Program::embed, "table"_a, "out"_a.noconvert())
      .def("angles", &Program::angles, "frequencies"_a, "out"_a.noconvert())
      .def("linear", &Program::linear, "matrix"_a, "x"_a.noconvert(), "gain"_a.none(), "epsilon"_a,
           "residual"_a.noconvert().none(), "out"_a.noconvert(), "scored"_a)
      .def("store", &Program::store, "cache"_a, "layer"_a, "qkv"_a.noconvert(),
           "angles"_a.noconvert(), "query_gain"_a.none(), "key_gain"_a.none(), "epsilon"_a,
           "out"_a.noconvert())
      .def("attend", &Program::attend, "cache"_a, "layer"_a, "window"_a, "queries"_a.noconvert(),
           "out"_a.noconvert(), "scored"_a)
      .def("select", &Program::select, "x"_a.noconvert(), "out"_a.noconvert())
      .def("run", &Program::run)
      .def_ro("seconds", &Program::seconds);
}
