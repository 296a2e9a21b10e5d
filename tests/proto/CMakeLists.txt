file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc)
list(FILTER sources EXCLUDE REGEX "_fuzzer\\.cc$")
nanhound_test(proto_test
  SOURCES ${sources}
  LIBRARIES nanhound_proto)

if(NANHOUND_FUZZERS)
  add_executable(trace_fuzzer io/trace_fuzzer.cc)
  target_compile_options(trace_fuzzer PRIVATE -fsanitize=fuzzer)
  target_link_options(trace_fuzzer PRIVATE -fsanitize=fuzzer)
  target_link_libraries(trace_fuzzer PRIVATE nanhound_proto)
  set_target_properties(trace_fuzzer PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/test-bin)
endif()
