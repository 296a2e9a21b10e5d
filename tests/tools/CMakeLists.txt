file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc)
nanhound_test(cli_test
  SOURCES ${sources}
  LIBRARIES nanhound_cli)
target_compile_definitions(cli_test PRIVATE NANHOUND_PYTHON="${Python_EXECUTABLE}")
