# Kernels read lanes past a row's end and discard them, also where another thread is writing.
target_compile_options(fastdt_simd PRIVATE -fno-sanitize=thread)

file(GLOB checks CONFIGURE_DEPENDS check_*.cpp)
add_executable(check ${checks})
target_link_libraries(check PRIVATE fastdt::fastdt_static fastdt_python_engines fastdt_buffer)
