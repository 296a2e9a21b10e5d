set(generated ${PROJECT_BINARY_DIR}/generated)
file(MAKE_DIRECTORY ${generated})
file(GLOB schemas CONFIGURE_DEPENDS *.proto)
foreach(path IN LISTS schemas)
  cmake_path(GET path STEM schema)
  add_custom_command(
    OUTPUT ${generated}/proto/${schema}.pb.cc ${generated}/proto/${schema}.pb.h
    COMMAND protobuf::protoc --cpp_out=${generated} -I${PROJECT_SOURCE_DIR} proto/${schema}.proto
    DEPENDS ${path})
  list(APPEND schema_sources ${generated}/proto/${schema}.pb.cc)
endforeach()

find_path(XXHASH_INCLUDE_DIR xxhash.h REQUIRED)
find_path(UTFCPP_INCLUDE_DIR utf8.h PATH_SUFFIXES utf8cpp REQUIRED)

set_source_files_properties(${schema_sources} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc)
nanhound_shared_part(proto ${schema_sources} ${sources})
target_include_directories(nanhound_proto SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR} ${UTFCPP_INCLUDE_DIR})
target_link_libraries(nanhound_proto PUBLIC
  protobuf::libprotobuf nlohmann_json::nlohmann_json absl::status absl::statusor absl::strings absl::str_format
  absl::flat_hash_map absl::flat_hash_set absl::memory absl::span absl::time)
if(NANHOUND_FUZZERS)
  target_compile_options(nanhound_proto PRIVATE -fsanitize=fuzzer-no-link)
  target_link_options(nanhound_proto INTERFACE -fsanitize=fuzzer-no-link)
endif()
