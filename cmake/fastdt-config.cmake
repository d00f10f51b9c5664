include("${CMAKE_CURRENT_LIST_DIR}/fastdt-targets.cmake")
