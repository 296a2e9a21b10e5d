# The install tree is the Python package:
#
#   nanhound/bin/     nanhound, nanhound-replay
#   nanhound/lib/     the tracer, and private copies of the shared libraries it needs
#   nanhound/include/, nanhound/lib/cmake/     for C++ programs

# RPATH rather than RUNPATH, because it also serves the bundled libraries'
# dependencies on each other.
add_link_options(LINKER:--disable-new-dtags)
set(CMAKE_INSTALL_RPATH "$ORIGIN/../lib" "$ORIGIN/../../torch/lib"
  "$ORIGIN/../../nvidia/cu${CUDAToolkit_VERSION_MAJOR}/lib" "$ORIGIN/../../nvidia/cuda_runtime/lib")

file(CONFIGURE OUTPUT build_facts.json CONTENT [[
{"version": "@PROJECT_VERSION@", "torch": "@TORCH_VERSION@", "cuda": "@NANHOUND_WITH_CUDA@"}
]] @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/build_facts.json DESTINATION nanhound)

# Debian's static protobuf and Abseil are not position-independent, so their
# shared builds travel with the package, under names that nothing else uses.
function(nanhound_bundle_dependencies)
  cmake_path(GET Python_EXECUTABLE PARENT_PATH python_folder)
  find_program(PATCHELF patchelf HINTS ${python_folder} NO_CACHE REQUIRED)
  install(CODE "set(make_private [[${Python_EXECUTABLE}]] [[${PROJECT_SOURCE_DIR}/cmake/make_private.py]]
    [[${PATCHELF}]] [[${CMAKE_NM}]])")
  install(CODE [[
    file(GET_RUNTIME_DEPENDENCIES
      EXECUTABLES $<TARGET_FILE:nanhound_command> $<TARGET_FILE:nanhound_replay_command>
      LIBRARIES $<TARGET_FILE:nanhound_tracer>
      PRE_INCLUDE_REGEXES "^libabsl_" "^libprotobuf" "^libutf8_" "^libxxhash"
      PRE_EXCLUDE_REGEXES ".*"
      RESOLVED_DEPENDENCIES_VAR libraries)
    execute_process(COMMAND ${make_private} "$ENV{DESTDIR}${CMAKE_INSTALL_PREFIX}/nanhound" ${libraries}
      COMMAND_ERROR_IS_FATAL ANY)
  ]])
endfunction()
