# The kernels, their thread pool and their dispatch, with no Python in them.
find_package(Threads REQUIRED)
option(REPRISE_WERROR "Treat compiler warnings as errors" OFF)
set(REPRISE_SANITIZE "" CACHE STRING "Sanitizers to build with, as -fsanitize lists them")

# Results must not depend on which multiplies and adds the compiler chooses to fuse.
set(REPRISE_FLAGS -O3 -ffp-contract=off -fno-math-errno -Wall -Wextra $<$<BOOL:${REPRISE_WERROR}>:-Werror>)
# GCC 12 can give a loop's stores a null base, and then drop the calls of a function that has one.
list(APPEND REPRISE_FLAGS -fno-delete-null-pointer-checks)
if(REPRISE_SANITIZE)
  # Instrumented kernels take several times as long to compile at -O3.
  list(APPEND REPRISE_FLAGS -O1 -g1 -fsanitize=${REPRISE_SANITIZE} -fno-sanitize-recover=all)
  add_link_options(-fsanitize=${REPRISE_SANITIZE})
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

add_library(kernels STATIC)
foreach(source dispatch experts thread_pool)
  target_sources(kernels PRIVATE ${CMAKE_CURRENT_LIST_DIR}/${source}.cpp)
endforeach()
target_compile_options(kernels PRIVATE ${REPRISE_FLAGS})
target_link_libraries(kernels PUBLIC Threads::Threads)

function(add_instruction_set name)
  add_library(${name} OBJECT ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/kernels/table.cpp)
  target_compile_options(${name} PRIVATE ${REPRISE_FLAGS} -DREPRISE_ISA=${name} ${ARGN})
  target_sources(kernels PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()

add_instruction_set(portable -DREPRISE_PORTABLE)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(AVX512 -mfma -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_instruction_set(avx2 -mavx2 -mfma -mf16c)
  add_instruction_set(avx512 ${AVX512})
  add_instruction_set(avx512_vnni ${AVX512} -mavx512vnni)
  add_instruction_set(avx512_zen ${AVX512} -mavx512vnni -DREPRISE_ZEN)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_instruction_set(neon -march=armv8.2-a+dotprod)
endif()
