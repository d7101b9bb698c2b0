# cmake -S . -B build -DCMAKE_PREFIX_PATH=PREFIX && cmake --build build
cmake_minimum_required(VERSION 3.16)
project(gpt2 CXX)
set(CMAKE_CXX_STANDARD 17)

find_package(vaddr 0.1 REQUIRED)

# The kernels are compiled when the program runs, so their text goes into it as a string.
foreach(name kernels training)
  file(READ ${name}.cl text)
  file(WRITE ${CMAKE_BINARY_DIR}/${name}.inc "R\"cl(${text})cl\"")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${name}.cl)
endforeach()
include_directories(${CMAKE_BINARY_DIR})

add_executable(gpt2 main.cpp)
target_link_libraries(gpt2 vaddr::vaddr)

add_executable(gpt2-train train.cpp)
target_link_libraries(gpt2-train vaddr::vaddr)

# Where MPI is installed, the trainer also runs under mpirun.
set(MPI_CXX_SKIP_MPICXX ON)
find_package(MPI QUIET COMPONENTS CXX)
if(MPI_FOUND)
  target_compile_definitions(gpt2-train PRIVATE WITH_MPI)
  target_link_libraries(gpt2-train MPI::MPI_CXX)
endif()
