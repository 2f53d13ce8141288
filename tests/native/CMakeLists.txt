cmake_minimum_required(VERSION 3.18...3.30)
project(check LANGUAGES CXX)

include(../../csrc/kernels.cmake)

add_executable(check check.cpp)
target_include_directories(check PRIVATE ../../csrc)
target_compile_options(check PRIVATE -O2)
target_link_libraries(check PRIVATE kernels)
