file(GLOB sources CONFIGURE_DEPENDS *.cc)
list(FILTER sources EXCLUDE REGEX "/(main|crash_report)\\.cc$")
add_library(nanhound_replay STATIC ${sources})
target_link_libraries(nanhound_replay
  PUBLIC nanhound_ops absl::int128
  PRIVATE nlohmann_json::nlohmann_json ${CMAKE_DL_LIBS})
# No symbol of libtorch.so is used, but it brings in every backend that this
# torch has, and a backend registers its kernels when it is loaded.
target_link_libraries(nanhound_replay INTERFACE
  "-Wl,--push-state,--no-as-needed" ${TORCH_ROOT}/lib/libtorch.so "-Wl,--pop-state")
# Op libraries such as torchvision's list libtorch_python.so as a dependency,
# which cannot load without a Python interpreter. The loader takes a program
# with that soname for the library, and ops call nothing in it.
target_link_options(nanhound_replay INTERFACE LINKER:-soname,libtorch_python.so)

add_executable(nanhound_replay_command main.cc crash_report.cc)
target_link_libraries(nanhound_replay_command PRIVATE nanhound_replay CLI11::CLI11)
set_target_properties(nanhound_replay_command PROPERTIES OUTPUT_NAME nanhound-replay)
# NVRTC, which cuDNN and some elementwise ops use, has no path to its own parts.
string(REGEX MATCH "^[0-9]+" cuda_major "${TORCH_CUDA_VERSION}")
foreach(folder cu${cuda_major} cuda_nvrtc)
  set_property(TARGET nanhound_replay_command APPEND PROPERTY
    BUILD_RPATH ${TORCH_ROOT}/../nvidia/${folder}/lib)
  set_property(TARGET nanhound_replay_command APPEND PROPERTY
    INSTALL_RPATH "$ORIGIN/../../nvidia/${folder}/lib")
endforeach()
install(TARGETS nanhound_replay_command DESTINATION nanhound/bin)
