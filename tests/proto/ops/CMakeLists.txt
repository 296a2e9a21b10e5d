nanhound_test(ops_test
  SOURCES arguments_test.cc op_info_test.cc op_testing.cc precision_test.cc
  LIBRARIES nanhound_ops)
