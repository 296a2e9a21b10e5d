add_library(nanhound_kernels STATIC cpu_scanner.cc cpu_tally.cc layout.cc)
target_link_libraries(nanhound_kernels PUBLIC
  absl::function_ref absl::inlined_vector absl::memory absl::span absl::status
  absl::statusor absl::strings absl::time Threads::Threads)
# GCC vectorises loops of unknown length only at -O3.
set_source_files_properties(cpu_tally.cc PROPERTIES COMPILE_OPTIONS "-O3;-funroll-loops")

if(NANHOUND_WITH_CUDA)
  target_sources(nanhound_kernels PRIVATE
    cuda_batch.cc cuda_device.cc cuda_scanner.cc cuda_slots.cc
    copy_kernel.cu index_kernel.cu scan_kernel.cu)
  target_link_libraries(nanhound_kernels PUBLIC CUDA::cudart)
else()
  target_sources(nanhound_kernels PRIVATE cuda_absent.cc)
endif()

if(NANHOUND_TESTS)
  add_executable(scan_bench ${PROJECT_SOURCE_DIR}/tools/bench/scan_bench.cc)
  target_link_libraries(scan_bench PRIVATE nanhound_kernels absl::str_format)
  set_target_properties(scan_bench PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/test-bin)
endif()
