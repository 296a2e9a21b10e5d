set(tracer ${PROJECT_SOURCE_DIR}/tracer)
nanhound_test(site_test
  SOURCES launch_log_test.cc site_table_test.cc
    ${tracer}/base/locks.cc ${tracer}/site/launch_log.cc ${tracer}/site/site_table.cc
  LIBRARIES nanhound_ops absl::node_hash_map)
