file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *_test.cc)
list(FILTER sources EXCLUDE REGEX "^ops/")
nanhound_test(tracer_test SOURCES ${sources} LIBRARIES nanhound_core)

if("replay" IN_LIST NANHOUND_PARTS)
  add_executable(check_origins check_origins.cc)
  target_link_libraries(check_origins PRIVATE nanhound_replay)
  set_target_properties(check_origins PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/test-bin)
endif()

add_executable(watch_from_cpp watch/watch_from_cpp.cc)
target_include_directories(watch_from_cpp PRIVATE ${PROJECT_SOURCE_DIR}/tracer/include)
target_link_libraries(watch_from_cpp PRIVATE nanhound_tracer nanhound_torch)
set_target_properties(watch_from_cpp PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/test-bin)
