# Defines nanhound_torch from the torch that Python_EXECUTABLE has, and sets
# NANHOUND_WITH_CUDA. find_package(Torch) is not used: with a CUDA wheel it fails
# where there is no toolkit, and its include folder shadows protobuf's headers.

find_package(Python REQUIRED COMPONENTS Interpreter)
# -E looks past pip's build isolation, at the environment being installed into.
execute_process(
  COMMAND ${Python_EXECUTABLE} -E ${CMAKE_CURRENT_LIST_DIR}/torch_facts.py
  OUTPUT_VARIABLE facts ERROR_VARIABLE problem RESULT_VARIABLE failed)
if(failed)
  message(FATAL_ERROR "nanhound builds against your own torch, so install torch first: ${problem}")
endif()
list(GET facts 0 TORCH_ROOT)
list(GET facts 1 TORCH_VERSION)
list(GET facts 2 TORCH_CUDA_VERSION)

set(torch_headers ${PROJECT_BINARY_DIR}/torch-${TORCH_VERSION})
file(MAKE_DIRECTORY ${torch_headers})
foreach(folder ATen c10 caffe2 fmt torch)
  file(CREATE_LINK ${TORCH_ROOT}/include/${folder} ${torch_headers}/${folder} SYMBOLIC)
endforeach()

add_library(nanhound_torch INTERFACE)
target_include_directories(nanhound_torch SYSTEM INTERFACE ${torch_headers})
target_compile_definitions(nanhound_torch INTERFACE
  AT_PER_OPERATOR_HEADERS NANHOUND_TORCH_VERSION="${TORCH_VERSION}")
target_link_libraries(nanhound_torch INTERFACE
  ${TORCH_ROOT}/lib/libtorch_cpu.so ${TORCH_ROOT}/lib/libc10.so)

set(NANHOUND_WITH_CUDA OFF)
find_program(NVCC nvcc HINTS ENV CUDA_HOME PATHS /usr/local/cuda PATH_SUFFIXES bin)
if(NOT NANHOUND_CUDA)
  set(reason "NANHOUND_CUDA is off")
elseif(TORCH_CUDA_VERSION STREQUAL "none")
  set(reason "torch ${TORCH_VERSION} has no CUDA")
elseif(NOT NVCC)
  set(reason "nvcc was not found")
else()
  set(CMAKE_CUDA_COMPILER ${NVCC} CACHE FILEPATH "")
  set(CMAKE_CUDA_ARCHITECTURES "75-real;80-real;90" CACHE STRING "")
  set(CMAKE_CUDA_RUNTIME_LIBRARY Shared)
  set(CMAKE_CUDA_STANDARD 17)
  set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
  enable_language(CUDA)
  find_package(CUDAToolkit REQUIRED)
  if(TORCH_CUDA_VERSION MATCHES "^${CUDAToolkit_VERSION_MAJOR}\\.")
    set(NANHOUND_WITH_CUDA ON)
  else()
    set(reason "nvcc is ${CUDAToolkit_VERSION} but torch uses CUDA ${TORCH_CUDA_VERSION}")
  endif()
endif()

if(NANHOUND_WITH_CUDA)
  message(STATUS "nanhound: building the CPU and CUDA paths for torch ${TORCH_VERSION}")
  add_compile_definitions(NANHOUND_WITH_CUDA)
else()
  message(WARNING "nanhound: building only the CPU path, because ${reason}")
endif()
