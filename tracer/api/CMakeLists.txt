# The two ways in for a C++ program. They use no LibTorch, and pick a build of the tracer at run time.
list(LENGTH TORCH_BUILDS count)
add_library(nanhound_loader OBJECT tracer_loader.cc)
target_compile_definitions(nanhound_loader PRIVATE NANHOUND_SOLE_BUILD="$<$<EQUAL:${count},1>:${TORCH_BUILDS}>")
target_link_libraries(nanhound_loader PUBLIC ${CMAKE_DL_LIBS})

add_library(nanhound_forwarder SHARED forwarder.cc)
target_link_libraries(nanhound_forwarder PRIVATE nanhound_loader)
set_target_properties(nanhound_forwarder PROPERTIES OUTPUT_NAME nanhound)

add_library(nanhound_preload SHARED preload.cc)
target_link_libraries(nanhound_preload PRIVATE nanhound_loader)

install(TARGETS nanhound_forwarder nanhound_preload DESTINATION nanhound/lib)
install(DIRECTORY ../include DESTINATION nanhound)
install(FILES ../../cmake/nanhoundConfig.cmake DESTINATION nanhound/lib/cmake/nanhound)
