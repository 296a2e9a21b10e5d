# All but the C API, so that the tests can link it.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *.cc)
list(FILTER sources EXCLUDE REGEX "^(ops|api)/")
set(core nanhound_core${SUFFIX})
add_library(${core} STATIC ${sources})
target_link_libraries(${core} PUBLIC
  nanhound_ops${SUFFIX} nanhound_kernels absl::inlined_vector absl::node_hash_map absl::hash ${CMAKE_DL_LIBS})
# at::parallel_for is inline, and serial without OpenMP. torch uses GCC's runtime,
# which ThreadSanitizer cannot follow.
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND NOT NANHOUND_SANITIZE STREQUAL "thread")
  target_compile_options(${core} PRIVATE -fopenmp)
  # The tracer takes the runtime that torch has loaded.
  target_link_options(${core} INTERFACE $<$<STREQUAL:$<TARGET_PROPERTY:TYPE>,EXECUTABLE>:-fopenmp>)
endif()

file(GLOB sources CONFIGURE_DEPENDS api/*_api.cc)
add_library(nanhound_tracer${SUFFIX} SHARED ${sources})
target_link_libraries(nanhound_tracer${SUFFIX} PRIVATE ${core})
set(hot_code ${CMAKE_CURRENT_SOURCE_DIR}/hot_code.ld)
target_link_options(nanhound_tracer${SUFFIX} PRIVATE LINKER:--script=${hot_code})
set_target_properties(nanhound_tracer${SUFFIX} PROPERTIES OUTPUT_NAME nanhound_tracer LINK_DEPENDS ${hot_code})
install(TARGETS nanhound_tracer${SUFFIX} DESTINATION ${BUILD_FOLDER})
