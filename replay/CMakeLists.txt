file(GLOB sources CONFIGURE_DEPENDS *.cc)
list(FILTER sources EXCLUDE REGEX "/(main|crash_report)\\.cc$")
add_library(nanhound_replay${SUFFIX} STATIC ${sources})
target_link_libraries(nanhound_replay${SUFFIX}
  PUBLIC nanhound_ops${SUFFIX} absl::int128
  PRIVATE nanhound_kernels nlohmann_json::nlohmann_json ${CMAKE_DL_LIBS})
# No symbol of libtorch.so is used, but it brings in every backend that this
# torch has, and a backend registers its kernels when it is loaded.
target_link_libraries(nanhound_replay${SUFFIX} INTERFACE
  "-Wl,--push-state,--no-as-needed" ${TORCH_FOLDER}/lib/libtorch.so "-Wl,--pop-state")
# Op libraries such as torchvision's list libtorch_python.so as a dependency,
# which cannot load without a Python interpreter. The loader takes a program
# with that soname for the library, and ops call nothing in it.
target_link_options(nanhound_replay${SUFFIX} INTERFACE LINKER:-soname,libtorch_python.so)

add_executable(nanhound_replay_command${SUFFIX} main.cc crash_report.cc)
target_link_libraries(nanhound_replay_command${SUFFIX} PRIVATE nanhound_replay${SUFFIX} CLI11::CLI11)
set_target_properties(nanhound_replay_command${SUFFIX} PROPERTIES OUTPUT_NAME nanhound-replay)
install(TARGETS nanhound_replay_command${SUFFIX} DESTINATION ${BUILD_FOLDER})
