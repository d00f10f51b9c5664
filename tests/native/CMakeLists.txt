# Kernels read lanes past a row's end and discard them, also where another thread is writing.
target_compile_options(fastdt_simd PRIVATE -fno-sanitize=thread)

file(GLOB checks CONFIGURE_DEPENDS check_*.cpp)
add_executable(check ${checks})
target_link_libraries(check PRIVATE fastdt::fastdt_static fastdt_python_engines fastdt_buffer)

# The sanitizers need the system's C++ runtime, and so the static library.
foreach(name fuzz threads)
  add_executable(${name} ${name}.cpp)
  target_link_libraries(${name} PRIVATE fastdt::fastdt_static)
endforeach()

if(CMAKE_SYSTEM_NAME STREQUAL Linux)
  add_executable(real_time real_time.c)
  target_link_libraries(real_time PRIVATE fastdt::fastdt ${CMAKE_DL_LIBS})
endif()
