cmake_minimum_required(VERSION 3.22)
project(control_loop CXX)

if(NOT TARGET fastdt::fastdt)  # it already exists within fastdt's own build
  find_package(fastdt REQUIRED)
endif()

add_executable(control_loop control_loop.cpp)
target_compile_features(control_loop PRIVATE cxx_std_17)
target_link_libraries(control_loop PRIVATE fastdt::fastdt)
