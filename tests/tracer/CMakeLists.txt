nanhound_test(provenance_test SOURCES record/window_budget_test.cc base/pool_test.cc tape/taint_test.cc base/region_test.cc LIBRARIES nanhound_provenance)

if("replay" IN_LIST NANHOUND_PARTS)
  add_executable(check_origins check_origins.cc)
  target_link_libraries(check_origins PRIVATE nanhound_replay)
  set_target_properties(check_origins PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/test-bin)
endif()
