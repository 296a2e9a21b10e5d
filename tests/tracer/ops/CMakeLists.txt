file(GLOB sources CONFIGURE_DEPENDS *_test.cc)
nanhound_test(ops_test
  SOURCES ${sources} op_testing.cc
  LIBRARIES nanhound_ops)

add_library(op_claims MODULE op_claims.cc)
target_link_libraries(op_claims PRIVATE nanhound_ops nlohmann_json::nlohmann_json)
set_target_properties(op_claims PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/test-bin)
