# Builds the test programs, with the library as a subproject.
cmake_minimum_required(VERSION 3.18)
project(nextloc_tests LANGUAGES C CXX)

set(CMAKE_C_STANDARD 99)
set(CMAKE_C_EXTENSIONS OFF)
find_package(Threads REQUIRED)
add_subdirectory(../../csrc library)

foreach(program driver api_contract)
  add_executable(${program} ${program}.c)
  target_compile_options(${program} PRIVATE -Wall -Wextra -Wpedantic)
  target_link_libraries(${program} PRIVATE nextloc_shared Threads::Threads)
endforeach()

# kernel_driver uses internal symbols, which only the static library exposes.
add_executable(kernel_driver kernel_driver.cpp)
target_compile_features(kernel_driver PRIVATE cxx_std_20)
target_compile_options(kernel_driver PRIVATE -Wall -Wextra -O1 $<$<CXX_COMPILER_ID:GNU>:-Wno-psabi>)
target_link_libraries(kernel_driver PRIVATE nextloc_static)
