# A user's project, in C alone. The tests copy it out of the tree.
cmake_minimum_required(VERSION 3.22)
project(play C)

if(FASTDT_SOURCE)
  add_subdirectory(${FASTDT_SOURCE} fastdt)
else()
  find_package(fastdt REQUIRED)
endif()

set(CMAKE_C_STANDARD 99)
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_NO_SYSTEM_FROM_IMPORTED ON)  # so that warnings in fastdt.h count
add_compile_options(-Wall -Wextra -pedantic -Werror)

add_executable(play play.c)
target_link_libraries(play PRIVATE fastdt::fastdt)
add_executable(play_static play.c)
target_link_libraries(play_static PRIVATE fastdt::fastdt_static)
