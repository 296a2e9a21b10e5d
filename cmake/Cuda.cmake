# Sets NANHOUND_WITH_CUDA, and with it NVCC, CUDA_CARDS and the include folders. The package takes only headers and a
# compiler from the toolkit: see kernels/cuda_driver.h.

set(NANHOUND_WITH_CUDA OFF)
find_program(NVCC nvcc HINTS ENV CUDA_HOME PATHS /usr/local/cuda PATH_SUFFIXES bin)
if(NOT NANHOUND_CUDA)
  set(reason "NANHOUND_CUDA is off")
elseif(TORCH_CUDA_MAJOR EQUAL 0)
  set(reason "this torch has no CUDA")
elseif(NOT NVCC)
  set(reason "nvcc was not found; it needs one of CUDA 12.0 or later")
else()
  set(CUDAToolkit_NVCC_EXECUTABLE ${NVCC} CACHE FILEPATH "")
  find_package(CUDAToolkit REQUIRED)
  list(GET TORCH_FOLDERS 0 torch)
  find_path(CUPTI_INCLUDE cupti.h HINTS ${CUDAToolkit_INCLUDE_DIRS} ${CUDAToolkit_LIBRARY_ROOT}/extras/CUPTI/include
    ${torch}/../nvidia/cu${CUDAToolkit_VERSION_MAJOR}/include)
  # A driver that suits torch also loads kernels from an older CUDA, but not from a newer major version.
  if(CUDAToolkit_VERSION_MAJOR LESS 12 OR CUDAToolkit_VERSION_MAJOR GREATER TORCH_CUDA_MAJOR)
    set(reason "nvcc is ${CUDAToolkit_VERSION}; for this torch it needs one from CUDA 12.0 to ${TORCH_CUDA_MAJOR}.x")
  elseif(NOT CUPTI_INCLUDE)
    set(reason "cupti.h was not found; install the CUPTI of CUDA ${CUDAToolkit_VERSION}")
  else()
    set(NANHOUND_WITH_CUDA ON)
  endif()
endif()

list(JOIN TORCH_BUILDS ", " names)
if(NOT NANHOUND_WITH_CUDA)
  message(WARNING "nanhound: building only the CPU path for torch ${names}, because ${reason}")
  return()
endif()
message(STATUS "nanhound: building the CPU and CUDA paths for torch ${names}")
add_compile_definitions(NANHOUND_WITH_CUDA)

# Code for one card also runs on the later ones of its major version. The driver compiles the PTX for any other.
execute_process(COMMAND ${NVCC} --list-gpu-code OUTPUT_VARIABLE known COMMAND_ERROR_IS_FATAL ANY)
foreach(card 75 80 90 100 120)
  if(known MATCHES "sm_${card}\n")
    list(APPEND CUDA_CARDS -gencode=arch=compute_${card},code=sm_${card})
  endif()
endforeach()
list(APPEND CUDA_CARDS -gencode=arch=compute_90,code=compute_90)

if(NANHOUND_TESTS)
  # The tests play a program that uses CUDA's runtime.
  set(CMAKE_CUDA_COMPILER ${NVCC} CACHE FILEPATH "")
  set(CMAKE_CUDA_ARCHITECTURES 75 CACHE STRING "")
  set(CMAKE_CUDA_RUNTIME_LIBRARY Shared)
  set(CMAKE_CUDA_STANDARD 17)
  enable_language(CUDA)
endif()
