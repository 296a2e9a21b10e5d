# Finds the torches to build for. find_package(Torch) is not used: with a CUDA wheel it fails where there is no
# toolkit, and its include folder shadows protobuf's headers.
#
#   TORCH_BUILDS        the builds' names; see proto/base/torch_version.h
#   TORCH_CUDA_MAJOR    the lowest CUDA version of those torches, or 0 if one has none

find_package(Python REQUIRED COMPONENTS Interpreter)
set(folders ${NANHOUND_TORCH})
if(NOT folders)
  set(folders $ENV{NANHOUND_TORCH})
endif()
execute_process(
  COMMAND ${Python_EXECUTABLE} ${CMAKE_CURRENT_LIST_DIR}/find_torch.py ${folders}
  OUTPUT_VARIABLE torches ERROR_VARIABLE problem RESULT_VARIABLE failed)
if(failed)
  message(FATAL_ERROR "nanhound: ${problem}")
endif()
string(JSON TORCH_CUDA_MAJOR GET "${torches}" cuda_major)
string(JSON TORCH_BUILDS GET "${torches}" names)
string(JSON TORCH_FOLDERS GET "${torches}" folders)

# A folder that uses LibTorch is added once for each torch, with these set:
#
#   SUFFIX          ends the names of its targets; empty for the first torch, which the tests use
#   TORCH_FOLDER    that torch
#   BUILD_FOLDER    where its targets are installed
function(nanhound_add_for_each_torch part)
  foreach(name TORCH_FOLDER IN ZIP_LISTS TORCH_BUILDS TORCH_FOLDERS)
    set(BUILD_FOLDER nanhound/lib/torch-${name})
    set(SUFFIX "${suffix_${name}}")
    add_subdirectory(${part} ${part}${SUFFIX})
  endforeach()
endfunction()

foreach(name folder IN ZIP_LISTS TORCH_BUILDS TORCH_FOLDERS)
  if(TARGET nanhound_torch)
    set(suffix_${name} -${name})
  endif()
  set(target nanhound_torch${suffix_${name}})
  set(headers ${PROJECT_BINARY_DIR}/torch-${name})
  file(MAKE_DIRECTORY ${headers})
  foreach(part ATen c10 caffe2 fmt torch)
    file(CREATE_LINK ${folder}/include/${part} ${headers}/${part} SYMBOLIC)
  endforeach()
  add_library(${target} INTERFACE)
  target_include_directories(${target} SYSTEM INTERFACE ${headers})
  target_compile_definitions(${target} INTERFACE AT_PER_OPERATOR_HEADERS NANHOUND_TORCH_BUILD="${name}")
  target_link_libraries(${target} INTERFACE ${folder}/lib/libtorch_cpu.so ${folder}/lib/libc10.so)
  # So that NVIDIA's libraries, which torch's need, do not have to be there.
  target_link_options(${target} INTERFACE LINKER:--allow-shlib-undefined)
endforeach()
