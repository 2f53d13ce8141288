# The kernels, their thread pool and their dispatch, with no Python in them.
find_package(Threads REQUIRED)
option(REPRISE_WERROR "Treat compiler warnings as errors" OFF)

# Results must not depend on which multiplies and adds the compiler chooses to fuse.
set(REPRISE_FLAGS -O3 -ffp-contract=off -fno-math-errno -Wall -Wextra $<$<BOOL:${REPRISE_WERROR}>:-Werror>)
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

add_library(kernels STATIC ${CMAKE_CURRENT_LIST_DIR}/pool.cpp ${CMAKE_CURRENT_LIST_DIR}/dispatch.cpp)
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
  add_instruction_set(avx2 -mavx2 -mfma)
  add_instruction_set(avx512 ${AVX512})
  add_instruction_set(avx512_vnni ${AVX512} -mavx512vnni)
  add_instruction_set(avx512_zen ${AVX512} -mavx512vnni -DREPRISE_HAS_SPARE_ADDERS)
  add_instruction_set(avx512_bf16 ${AVX512} -mavx512vnni -mavx512bf16)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_instruction_set(neon -march=armv8.2-a+dotprod)
endif()
