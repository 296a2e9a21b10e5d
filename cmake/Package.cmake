# The install tree is the Python package:
#
#   nanhound/bin/                the commands
#   nanhound/lib/torch-NAME/     the tracer and nanhound-replay, for one torch
#   nanhound/lib/                what all of those share, and the libraries that C++ programs link or preload
#   nanhound/include/, nanhound/lib/cmake/     for C++ programs

add_link_options(LINKER:--as-needed,--gc-sections)

# A part that needs no LibTorch. It is installed as lib/libnanhound_PART.so.
function(nanhound_shared_part part)
  add_library(nanhound_${part} SHARED ${ARGN})
  set_target_properties(nanhound_${part} PROPERTIES OUTPUT_NAME ${part} CXX_VISIBILITY_PRESET default)
  target_compile_options(nanhound_${part} PRIVATE -fno-semantic-interposition)
endfunction()

# Static protobuf and Abseil are rarely position-independent, so shared builds
# travel with the package, under names that nothing else uses.
function(nanhound_bundle_dependencies)
  cmake_path(GET Python_EXECUTABLE PARENT_PATH python_folder)
  find_program(PATCHELF patchelf HINTS ${python_folder} NO_CACHE REQUIRED)
  install(CODE "set(make_private [[${Python_EXECUTABLE}]] [[${PROJECT_SOURCE_DIR}/cmake/make_private.py]]
    [[${PATCHELF}]] [[${CMAKE_NM}]])")
  install(CODE [[
    file(GET_RUNTIME_DEPENDENCIES
      EXECUTABLES $<TARGET_FILE:nanhound_command> $<TARGET_FILE:nanhound_replay_command>
      LIBRARIES $<TARGET_FILE:nanhound_tracer>
      PRE_INCLUDE_REGEXES "^libabsl_" "^libproto" "^libutf8_" "^libxxhash" "^libkernels"
      PRE_EXCLUDE_REGEXES ".*"
      DIRECTORIES $<TARGET_FILE_DIR:protobuf::libprotobuf>
      RESOLVED_DEPENDENCIES_VAR libraries)
    execute_process(COMMAND ${make_private} "$ENV{DESTDIR}${CMAKE_INSTALL_PREFIX}/nanhound" ${libraries}
      COMMAND_ERROR_IS_FATAL ANY)
  ]])
endfunction()
