# The C library, static and shared, and its example. See docs/c.md. setup.py builds for Python.
cmake_minimum_required(VERSION 3.18)

set(version_file "${CMAKE_CURRENT_SOURCE_DIR}/../nextloc_min/__init__.py")
set(flags_file "${CMAKE_CURRENT_SOURCE_DIR}/math/instruction_sets.txt")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${version_file}" "${flags_file}")

file(STRINGS "${version_file}" version REGEX "^__version__ = ")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version}")
set(CMAKE_BUILD_TYPE Release CACHE STRING "Release, Debug, RelWithDebInfo or MinSizeRel")
project(nextloc VERSION ${version} LANGUAGES C CXX
        DESCRIPTION "Next-location prediction for a base station or an edge box")

include(CheckCXXSymbolExists)
include(GNUInstallDirs)
find_package(Threads REQUIRED)

set(CMAKE_C_STANDARD 99)
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)  # both libraries share the same objects
include_directories(.)
# Per-symbol sections let the linker remove unused code. -Wno-psabi suppresses the many notes about
# the GCC 7.1 ABI change on 32-bit Arm.
add_compile_options(-ffunction-sections -fdata-sections $<$<CXX_COMPILER_ID:GNU>:-Wno-psabi>)

# kernels.cpp is compiled once per instruction set of the target.
file(STRINGS "${flags_file}" rows REGEX "^[a-z]")
foreach(row IN LISTS rows)
  separate_arguments(flags UNIX_COMMAND "${row}")
  list(POP_FRONT flags isa macro)
  if(isa STREQUAL "all")
    add_compile_options(${flags})
    continue()
  endif()
  if(NOT macro STREQUAL "-")
    check_cxx_symbol_exists(${macro} "" NEXTLOC_TARGET${macro})
    if(NOT NEXTLOC_TARGET${macro})
      continue()
    endif()
  endif()
  add_library(nextloc_${isa} OBJECT math/kernels.cpp)
  target_compile_options(nextloc_${isa} PRIVATE -DNEXTLOC_ISA=${isa} ${flags})
  list(APPEND objects $<TARGET_OBJECTS:nextloc_${isa}>)
endforeach()

file(GLOB sources CONFIGURE_DEPENDS base/*.cpp math/*.cpp ids/*.cpp config/*.cpp features/*.cpp
     model/*.cpp inference/*.cpp tracking/*.cpp c/*.cpp)
list(FILTER sources EXCLUDE REGEX "/math/kernels\\.cpp$")
# The sources without numerical loops use -O2, which makes the library 45 KB smaller.
file(GLOB scalar_sources base/*.cpp tracking/*.cpp c/*.cpp)
set_source_files_properties(${scalar_sources} PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Release>:-O2>)
add_library(nextloc_runtime OBJECT ${sources})
list(APPEND objects $<TARGET_OBJECTS:nextloc_runtime>)

add_library(nextloc_static STATIC ${objects})
add_library(nextloc_shared SHARED ${objects})
foreach(library nextloc_static nextloc_shared)
  set_target_properties(${library} PROPERTIES OUTPUT_NAME nextloc)
  target_include_directories(${library} INTERFACE .)
  target_link_libraries(${library} PRIVATE Threads::Threads)
endforeach()
# The header's structs may grow with any minor release.
set_target_properties(nextloc_shared PROPERTIES VERSION ${PROJECT_VERSION}
                      SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})

add_executable(nextloc-predict examples/predict.c)
target_link_libraries(nextloc-predict PRIVATE nextloc_static)

if(APPLE)
  target_link_options(nextloc_shared PRIVATE "LINKER:-dead_strip,-exported_symbol,_nextloc_*")
else()
  target_link_options(nextloc_shared PRIVATE
                      "LINKER:--gc-sections,--version-script=${PROJECT_SOURCE_DIR}/cmake/exports.map")
  target_link_options(nextloc-predict PRIVATE LINKER:--gc-sections)
endif()

# The pkg-config file uses paths relative to itself, so that `cmake --install --prefix` works.
file(RELATIVE_PATH pc_prefix "${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig" "${CMAKE_INSTALL_PREFIX}")
file(RELATIVE_PATH pc_libdir "${CMAKE_INSTALL_PREFIX}" "${CMAKE_INSTALL_FULL_LIBDIR}")
file(RELATIVE_PATH pc_includedir "${CMAKE_INSTALL_PREFIX}" "${CMAKE_INSTALL_FULL_INCLUDEDIR}")
set(pc_runtime ${CMAKE_CXX_IMPLICIT_LINK_LIBRARIES})  # the C++ runtime, for C programs
list(REMOVE_ITEM pc_runtime "" ${CMAKE_C_IMPLICIT_LINK_LIBRARIES})
list(TRANSFORM pc_runtime PREPEND -l)
list(JOIN pc_runtime " " pc_runtime)
configure_file(cmake/nextloc.pc.in nextloc.pc @ONLY)

install(TARGETS nextloc_static nextloc_shared)
install(FILES nextloc.h TYPE INCLUDE)
install(FILES "${PROJECT_BINARY_DIR}/nextloc.pc" DESTINATION "${CMAKE_INSTALL_LIBDIR}/pkgconfig")
