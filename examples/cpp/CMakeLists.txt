# cmake -S . -B build -DSITE_PACKAGES=<the folder that holds torch and nanhound>
cmake_minimum_required(VERSION 3.24)
project(nanhound_example CXX)
set(CMAKE_CXX_STANDARD 20)

# find_package(Torch) does as well, but with a CUDA wheel it needs the toolkit.
set(TORCH ${SITE_PACKAGES}/torch CACHE PATH "")
include_directories(SYSTEM ${TORCH}/include)
link_libraries(${TORCH}/lib/libtorch_cpu.so ${TORCH}/lib/libc10.so)
# Reports name lines only if there is debug information.
add_compile_options(-g1)

add_executable(train train.cc)

find_package(nanhound REQUIRED HINTS ${SITE_PACKAGES}/nanhound)
add_executable(train_linked train.cc)
target_compile_definitions(train_linked PRIVATE NANHOUND_LINKED)
target_link_libraries(train_linked PRIVATE nanhound::tracer)
