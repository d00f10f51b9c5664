# Builds all of fastdt's C++. By default that is the C library, which needs no Python.
cmake_minimum_required(VERSION 3.22...4.5)

if(CMAKE_CURRENT_SOURCE_DIR STREQUAL CMAKE_CURRENT_BINARY_DIR)
  message(FATAL_ERROR "A build here would overwrite the Makefile: run cmake -S . -B build")
endif()

file(STRINGS pyproject.toml version REGEX "^version = ")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version}")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS pyproject.toml)
project(fastdt VERSION ${version} LANGUAGES C CXX
        DESCRIPTION "Decision Transformer inference for real-time control")

option(FASTDT_BUILD_PYTHON "Build the Python modules, as setup.py does" OFF)
option(FASTDT_BUILD_TESTS "Build the programs in tests/native" OFF)
option(FASTDT_BUILD_EXAMPLES "Build the program in examples/cpp" OFF)
option(FASTDT_BUILD_BENCHMARKS "Build the C++ in benchmarks/speed" OFF)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "The build type" FORCE)
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# Link-time optimisation could move code between instruction sets.
set(CMAKE_INTERPROCEDURAL_OPTIMIZATION OFF)
# No -march: csrc/simd names its instruction sets itself and picks one at run time.
# -O3 also holds inside a parent project that names no build type.
add_compile_options($<$<NOT:$<CONFIG:Debug>>:-O3> -ffp-contract=fast -fno-math-errno -fno-wrapv
                    -ffunction-sections -fdata-sections -Wall)
include_directories(csrc)
find_package(Threads REQUIRED)

# Each source is compiled once, into one of these, for all that link it.
function(fastdt_objects name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "EXCEPT" "")
  file(GLOB sources CONFIGURE_DEPENDS ${arg_UNPARSED_ARGUMENTS})
  if(arg_EXCEPT)
    get_target_property(taken ${arg_EXCEPT} SOURCES)
    list(REMOVE_ITEM sources ${taken})
  endif()
  add_library(${name} OBJECT EXCLUDE_FROM_ALL ${sources})
  target_link_libraries(${name} PUBLIC Threads::Threads)
endfunction()

fastdt_objects(fastdt_simd csrc/simd/*.cpp)
fastdt_objects(fastdt_capi csrc/capi/*.cpp)
fastdt_objects(fastdt_buffer csrc/buffer/*.cpp)
# The engines of planning, accelerate() and the GPU, which only Python reaches.
fastdt_objects(fastdt_python_engines
               csrc/engine/beam_*.cpp csrc/engine/graph_*.cpp csrc/engine/*window*.cpp)
fastdt_objects(fastdt_core csrc/engine/*.cpp csrc/program/*.cpp csrc/threads/*.cpp
               EXCEPT fastdt_python_engines)
target_compile_definitions(fastdt_capi PRIVATE FASTDT_VERSION="${PROJECT_VERSION}")

include(cmake/library.cmake)

if(FASTDT_BUILD_PYTHON)
  find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
  set(PYBIND11_NOPYTHON ON)  # only its headers
  find_package(pybind11 CONFIG REQUIRED)
  foreach(name engine buffer)
    Python_add_library(_${name} MODULE WITH_SOABI csrc/bindings/${name}.cpp)
    target_link_libraries(_${name} PRIVATE pybind11::headers)
  endforeach()
  target_link_libraries(_engine PRIVATE fastdt_core fastdt_simd fastdt_python_engines)
  target_link_libraries(_buffer PRIVATE fastdt_buffer)
endif()

if(FASTDT_BUILD_TESTS)
  add_subdirectory(tests/native)
endif()
if(FASTDT_BUILD_EXAMPLES)
  add_subdirectory(examples/cpp)
endif()
if(FASTDT_BUILD_BENCHMARKS)
  add_subdirectory(benchmarks/speed)
endif()
