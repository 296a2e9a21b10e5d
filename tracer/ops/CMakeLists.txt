file(GLOB sources CONFIGURE_DEPENDS *.cc)
add_library(nanhound_ops${SUFFIX} STATIC ${sources})
target_link_libraries(nanhound_ops${SUFFIX} PUBLIC nanhound_proto nanhound_torch${SUFFIX}
  absl::hash absl::synchronization)
