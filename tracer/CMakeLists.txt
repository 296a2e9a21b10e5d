# The parts that need no LibTorch.
set(plain base/pool.cc base/region.cc record/window_budget.cc tape/taint.cc)
add_library(nanhound_provenance STATIC ${plain})
target_link_libraries(nanhound_provenance PUBLIC nanhound_proto absl::inlined_vector)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *.cc)
list(FILTER sources EXCLUDE REGEX "^ops/")
list(REMOVE_ITEM sources ${plain} api/preload.cc)
add_library(nanhound_tracer SHARED ${sources})
target_link_libraries(nanhound_tracer PRIVATE
  nanhound_provenance nanhound_ops nanhound_kernels absl::node_hash_map absl::hash ${CMAKE_DL_LIBS})
if(NANHOUND_WITH_CUDA)
  target_link_libraries(nanhound_tracer PRIVATE ${TORCH_ROOT}/lib/libc10_cuda.so CUDA::cudart)
  find_path(CUPTI_INCLUDE cupti.h REQUIRED HINTS ${CUDAToolkit_INCLUDE_DIRS}
    ${CUDAToolkit_LIBRARY_ROOT}/extras/CUPTI/include ${TORCH_ROOT}/../nvidia/cu${CUDAToolkit_VERSION_MAJOR}/include)
  target_include_directories(nanhound_tracer SYSTEM PRIVATE ${CUPTI_INCLUDE})
endif()
# at::parallel_for is inline, and serial without OpenMP. torch uses GCC's runtime,
# which ThreadSanitizer cannot follow.
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND NOT NANHOUND_SANITIZE STREQUAL "thread")
  target_compile_options(nanhound_tracer PRIVATE -fopenmp)
  target_link_options(nanhound_tracer PRIVATE -fopenmp)
endif()
set_target_properties(nanhound_tracer PROPERTIES OUTPUT_NAME nanhound)

add_library(nanhound_preload SHARED api/preload.cc)
target_compile_definitions(nanhound_preload PRIVATE NANHOUND_TORCH_VERSION="${TORCH_VERSION}")
target_link_libraries(nanhound_preload PRIVATE ${CMAKE_DL_LIBS})

install(TARGETS nanhound_tracer nanhound_preload DESTINATION nanhound/lib)
install(DIRECTORY include DESTINATION nanhound)
install(FILES ../cmake/nanhoundConfig.cmake DESTINATION nanhound/lib/cmake/nanhound)
