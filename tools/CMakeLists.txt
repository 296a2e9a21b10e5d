add_library(nanhound_cli STATIC
  cli/bisect.cc
  cli/byte_size.cc
  cli/doctor.cc
  cli/explanation.cc
  cli/export.cc
  cli/failure_story.cc
  cli/files.cc
  cli/fix_search.cc
  cli/headline.cc
  cli/html.cc
  cli/html_element_map.cc
  cli/html_history.cc
  cli/html_replay.cc
  cli/html_report.cc
  cli/install.cc
  cli/json.cc
  cli/json_report.cc
  cli/phrases.cc
  cli/process.cc
  cli/record.cc
  cli/replay.cc
  cli/report.cc
  cli/repro_script.cc
  cli/run.cc
  cli/run_facts.cc
  cli/safetensors.cc
  cli/saved_tensors.cc
  cli/show.cc
  cli/signal_witness.cc
  cli/slice_bisection.cc
  cli/tensor_values.cc
  cli/text_report.cc
  cli/traced_program.cc
  cli/value_story.cc)
target_link_libraries(nanhound_cli PUBLIC nanhound_proto nlohmann_json::nlohmann_json)

add_executable(nanhound_command cli/main.cc)
target_link_libraries(nanhound_command PRIVATE nanhound_cli CLI11::CLI11)
set_target_properties(nanhound_command PROPERTIES OUTPUT_NAME nanhound)
install(TARGETS nanhound_command DESTINATION nanhound/bin)
