nanhound_shared_part(kernels cpu_scanner.cc cpu_tally.cc layout.cc)
target_link_libraries(nanhound_kernels PUBLIC
  absl::function_ref absl::inlined_vector absl::memory absl::span absl::status
  absl::statusor absl::strings absl::time Threads::Threads)
# GCC vectorises loops of unknown length only at -O3.
set_source_files_properties(cpu_tally.cc PROPERTIES COMPILE_OPTIONS "-O3;-funroll-loops")

if(NANHOUND_WITH_CUDA)
  set(image ${CMAKE_CURRENT_BINARY_DIR}/cuda_kernels.fatbin)
  add_custom_command(OUTPUT ${image}
    COMMAND ${NVCC} -fatbin -std=c++17 -O3 -DNDEBUG --threads 0 -Xfatbin=-compress-all ${CUDA_CARDS}
      -ccbin ${CMAKE_CXX_COMPILER} -allow-unsupported-compiler -I${PROJECT_SOURCE_DIR}
      ${CMAKE_CURRENT_SOURCE_DIR}/cuda_kernels.cu -o ${image}
    DEPENDS cuda_kernels.cu copy_kernel.cuh gather_kernel.cuh index_kernel.cuh scan_kernel.cuh cuda_block.cuh
      cuda_params.h encoding.h format.h
    VERBATIM)
  set_source_files_properties(cuda_image.cc PROPERTIES
    OBJECT_DEPENDS ${image} COMPILE_OPTIONS -Wa,-I${CMAKE_CURRENT_BINARY_DIR})
  target_sources(nanhound_kernels PRIVATE
    cuda_batch.cc cuda_device.cc cuda_driver.cc cuda_gpu.cc cuda_image.cc cuda_scanner.cc cuda_slots.cc)
  target_include_directories(nanhound_kernels SYSTEM PUBLIC ${CUDAToolkit_INCLUDE_DIRS} ${CUPTI_INCLUDE})
  target_link_libraries(nanhound_kernels PRIVATE ${CMAKE_DL_LIBS})
else()
  target_sources(nanhound_kernels PRIVATE cuda_absent.cc)
endif()

if(NANHOUND_TESTS)
  add_executable(scan_bench ${PROJECT_SOURCE_DIR}/tools/bench/scan_bench.cc)
  target_link_libraries(scan_bench PRIVATE nanhound_kernels absl::str_format $<TARGET_NAME_IF_EXISTS:CUDA::cudart>)
  set_target_properties(scan_bench PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/test-bin)
endif()
