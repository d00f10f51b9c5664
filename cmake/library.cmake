# The C library, shared and static, and what lets other projects find it.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

# A folder of its own hides the private headers beside it from a parent project.
configure_file(csrc/capi/fastdt.h include/fastdt.h COPYONLY)

add_library(fastdt SHARED)
add_library(fastdt_static STATIC)
foreach(library fastdt fastdt_static)
  add_library(fastdt::${library} ALIAS ${library})
  target_sources(${library} PRIVATE $<TARGET_OBJECTS:fastdt_capi> $<TARGET_OBJECTS:fastdt_core>
                                    $<TARGET_OBJECTS:fastdt_simd>)
  target_include_directories(${library} INTERFACE $<BUILD_INTERFACE:${PROJECT_BINARY_DIR}/include>
                                                  $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
  set_target_properties(${library} PROPERTIES OUTPUT_NAME fastdt)
endforeach()

# Before 1.0, a minor release may change the header's structs.
set_target_properties(fastdt PROPERTIES VERSION ${PROJECT_VERSION}
                      SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
target_link_libraries(fastdt PRIVATE Threads::Threads)
if(NOT APPLE)
  # The C++ runtime is linked in and hidden, so it cannot clash with the program's own.
  # `-z now` binds symbols at load, and not during the first action.
  set(exports ${CMAKE_CURRENT_LIST_DIR}/exports.map)
  target_link_options(fastdt PRIVATE -static-libstdc++ -static-libgcc
                      LINKER:--version-script=${exports},--gc-sections,-z,now)
  set_target_properties(fastdt PROPERTIES LINK_DEPENDS ${exports})
endif()

# What a C compiler must be told to link the static library.
set(runtime ${CMAKE_CXX_IMPLICIT_LINK_LIBRARIES})
list(FILTER runtime INCLUDE REGEX "c\\+\\+")
list(REMOVE_DUPLICATES runtime)
list(APPEND runtime m pthread)
target_link_libraries(fastdt_static INTERFACE ${runtime})

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/fastdt)
write_basic_package_version_file(fastdt-config-version.cmake COMPATIBILITY SameMinorVersion)
install(TARGETS fastdt fastdt_static EXPORT fastdt)
install(FILES csrc/capi/fastdt.h TYPE INCLUDE)
install(EXPORT fastdt NAMESPACE fastdt:: FILE fastdt-targets.cmake DESTINATION ${package_dir})
install(FILES cmake/fastdt-config.cmake ${PROJECT_BINARY_DIR}/fastdt-config-version.cmake
        DESTINATION ${package_dir})

# Its paths are relative, so that the installed tree can be moved.
file(RELATIVE_PATH lib_to_include ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
list(JOIN runtime " -l" runtime)
configure_file(cmake/fastdt.pc.in fastdt.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/fastdt.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
