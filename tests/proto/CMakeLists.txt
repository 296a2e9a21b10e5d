nanhound_test(proto_test
  SOURCES fix_test.cc merge_test.cc run_test.cc text_test.cc trace_reader_test.cc
    trace_testing.cc trace_writer_test.cc
  LIBRARIES nanhound_proto)

if(NANHOUND_FUZZERS)
  add_executable(trace_fuzzer trace_fuzzer.cc)
  target_compile_options(trace_fuzzer PRIVATE -fsanitize=fuzzer)
  target_link_options(trace_fuzzer PRIVATE -fsanitize=fuzzer)
  target_link_libraries(trace_fuzzer PRIVATE nanhound_proto)
  set_target_properties(trace_fuzzer PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/test-bin)
endif()
