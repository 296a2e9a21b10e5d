file(GLOB_RECURSE sources CONFIGURE_DEPENDS cli/*.cc)
list(FILTER sources EXCLUDE REGEX "main\\.cc$")
add_library(nanhound_cli STATIC ${sources})
target_link_libraries(nanhound_cli PUBLIC nanhound_proto)
# For c10's header-only float types. The command does not link LibTorch.
target_include_directories(nanhound_cli SYSTEM PRIVATE $<TARGET_PROPERTY:nanhound_torch,INTERFACE_INCLUDE_DIRECTORIES>)

add_executable(nanhound_command cli/main.cc)
target_link_libraries(nanhound_command PRIVATE nanhound_cli CLI11::CLI11)
set_target_properties(nanhound_command PROPERTIES OUTPUT_NAME nanhound)

add_executable(nanhound_replay_picker cli/replay_main.cc)
target_link_libraries(nanhound_replay_picker PRIVATE nanhound_cli)
set_target_properties(nanhound_replay_picker PROPERTIES OUTPUT_NAME nanhound-replay)

install(TARGETS nanhound_command nanhound_replay_picker DESTINATION nanhound/bin)
