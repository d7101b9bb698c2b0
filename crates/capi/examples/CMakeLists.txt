# cmake -S . -B build -DCMAKE_PREFIX_PATH=PREFIX && cmake --build build
cmake_minimum_required(VERSION 3.16)
project(vaddr_examples C CXX)
set(CMAKE_CXX_STANDARD 17)

find_package(vaddr 0.1 REQUIRED)
find_package(OpenCL REQUIRED)
find_library(CLBLAST clblast REQUIRED)

add_executable(axpy axpy.c)
target_link_libraries(axpy vaddr::vaddr_static)

add_executable(convolution convolution.cpp)
target_link_libraries(convolution vaddr::vaddr OpenCL::OpenCL ${CLBLAST})
