cmake_minimum_required(VERSION 3.18...3.30)
project(reprise LANGUAGES CXX)

include(csrc/kernels.cmake)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
nanobind_add_module(_native NOMINSIZE NB_SUPPRESS_WARNINGS csrc/module.cpp csrc/device.cpp csrc/program.cpp)
target_compile_options(_native PRIVATE ${REPRISE_FLAGS})
target_link_libraries(_native PRIVATE kernels)
install(TARGETS _native LIBRARY DESTINATION reprise/backends/cpu)
