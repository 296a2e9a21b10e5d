add_library(nanhound_ops STATIC arguments.cc index_bounds.cc op_info.cc precision.cc)
target_link_libraries(nanhound_ops PUBLIC nanhound_proto nanhound_torch absl::synchronization)
