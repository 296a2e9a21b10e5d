# find_package(nanhound) defines nanhound::tracer. The program must also link a
# LibTorch that nanhound has a build for.
get_filename_component(nanhound_package "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)
if(NOT TARGET nanhound::tracer)
  add_library(nanhound::tracer SHARED IMPORTED)
  set_target_properties(nanhound::tracer PROPERTIES
    IMPORTED_LOCATION "${nanhound_package}/lib/libnanhound.so"
    INTERFACE_INCLUDE_DIRECTORIES "${nanhound_package}/include")
endif()
