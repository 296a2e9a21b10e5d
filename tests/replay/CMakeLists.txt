file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc)
list(FILTER sources EXCLUDE REGEX "_fuzzer\\.cc$")
nanhound_test(replay_test
  SOURCES ${sources}
  LIBRARIES nanhound_replay)

add_test(NAME replay_reports_bad_flags_as_json
  COMMAND nanhound_replay_command replay --json --dtype fp8)
set_tests_properties(replay_reports_bad_flags_as_json PROPERTIES
  PASS_REGULAR_EXPRESSION "\"error\":\"--dtype")

if(NANHOUND_FUZZERS)
  set(corpus ${CMAKE_CURRENT_BINARY_DIR}/corpus)
  file(MAKE_DIRECTORY ${corpus})
  add_custom_command(OUTPUT ${corpus}/seed
    COMMAND protobuf::protoc --encode=nanhound.pb.Slice -I${PROJECT_SOURCE_DIR} proto/trace.proto
      < ${CMAKE_CURRENT_SOURCE_DIR}/slice_fuzzer_seed.txtpb > ${corpus}/seed
    DEPENDS slice_fuzzer_seed.txtpb)
  # The code under test is compiled again here, so that it is instrumented.
  add_executable(slice_fuzzer slice_fuzzer.cc ${corpus}/seed
    ${PROJECT_SOURCE_DIR}/tracer/ops/argument_codec.cc
    ${PROJECT_SOURCE_DIR}/proto/slice.cc ${PROJECT_SOURCE_DIR}/replay/slice_check.cc)
  target_compile_options(slice_fuzzer PRIVATE -fsanitize=fuzzer)
  target_link_options(slice_fuzzer PRIVATE -fsanitize=fuzzer)
  target_link_libraries(slice_fuzzer PRIVATE nanhound_proto nanhound_torch absl::int128)
  set_target_properties(slice_fuzzer PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/test-bin)
endif()
