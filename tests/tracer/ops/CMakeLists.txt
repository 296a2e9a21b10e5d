file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc)
nanhound_test(ops_test
  SOURCES ${sources}
  LIBRARIES nanhound_ops)
