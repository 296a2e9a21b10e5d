file(GLOB sources CONFIGURE_DEPENDS *.cc)
add_library(nanhound_ops STATIC ${sources})
target_link_libraries(nanhound_ops PUBLIC nanhound_proto nanhound_torch absl::hash absl::synchronization)
