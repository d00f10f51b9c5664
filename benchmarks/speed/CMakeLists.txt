add_library(limits MODULE limits.cpp)
target_compile_options(limits PRIVATE -march=native)
set_target_properties(limits PROPERTIES CXX_VISIBILITY_PRESET default PREFIX "" SUFFIX ""
                      LIBRARY_OUTPUT_DIRECTORY "${CMAKE_RUNTIME_OUTPUT_DIRECTORY}")

add_executable(c_library c_library.cpp)
target_link_libraries(c_library PRIVATE fastdt::fastdt Threads::Threads)
