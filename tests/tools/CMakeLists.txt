nanhound_test(cli_test
  SOURCES export_test.cc html_report_test.cc json_report_test.cc sample_run.cc
    tensor_values_test.cc text_report_test.cc
  LIBRARIES nanhound_cli)
target_compile_definitions(cli_test PRIVATE NANHOUND_PYTHON="${Python_EXECUTABLE}")
