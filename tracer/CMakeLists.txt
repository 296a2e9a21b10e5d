# All but the C API, so that the tests can link it.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *.cc)
list(FILTER sources EXCLUDE REGEX "^(ops|api)/")
add_library(nanhound_core STATIC ${sources})
target_link_libraries(nanhound_core PUBLIC
  nanhound_ops nanhound_kernels absl::inlined_vector absl::node_hash_map absl::hash ${CMAKE_DL_LIBS})
if(NANHOUND_WITH_CUDA)
  target_link_libraries(nanhound_core PUBLIC ${TORCH_ROOT}/lib/libc10_cuda.so CUDA::cudart)
  find_path(CUPTI_INCLUDE cupti.h REQUIRED HINTS ${CUDAToolkit_INCLUDE_DIRS}
    ${CUDAToolkit_LIBRARY_ROOT}/extras/CUPTI/include ${TORCH_ROOT}/../nvidia/cu${CUDAToolkit_VERSION_MAJOR}/include)
  target_include_directories(nanhound_core SYSTEM PRIVATE ${CUPTI_INCLUDE})
endif()
# at::parallel_for is inline, and serial without OpenMP. torch uses GCC's runtime,
# which ThreadSanitizer cannot follow.
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND NOT NANHOUND_SANITIZE STREQUAL "thread")
  target_compile_options(nanhound_core PRIVATE -fopenmp)
  target_link_options(nanhound_core INTERFACE -fopenmp)
endif()

add_library(nanhound_tracer SHARED api/c_api.cc)
target_link_libraries(nanhound_tracer PRIVATE nanhound_core)
set_target_properties(nanhound_tracer PROPERTIES OUTPUT_NAME nanhound)

add_library(nanhound_preload SHARED api/preload.cc)
target_compile_definitions(nanhound_preload PRIVATE NANHOUND_TORCH_VERSION="${TORCH_VERSION}")
target_link_libraries(nanhound_preload PRIVATE ${CMAKE_DL_LIBS})

install(TARGETS nanhound_tracer nanhound_preload DESTINATION nanhound/lib)
install(DIRECTORY include DESTINATION nanhound)
install(FILES ../cmake/nanhoundConfig.cmake DESTINATION nanhound/lib/cmake/nanhound)
