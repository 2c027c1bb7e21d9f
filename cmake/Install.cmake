# Installs the library, its headers and the package for find_package(cubind). In a wheel, the prefix is the folder of
# the Python package.
include(CMakePackageConfigHelpers)

if(CUBIND_PYTHON)
  set(cubind_lib_dir cubind/lib)
  set(cubind_include_dir cubind/include)
else()
  include(GNUInstallDirs)
  set(cubind_lib_dir "${CMAKE_INSTALL_LIBDIR}")
  set(cubind_include_dir "${CMAKE_INSTALL_INCLUDEDIR}")
endif()

# Only the public header is installed, with those that it needs.
set(unread_headers cubind/cubind.h)
set(installed_headers "")
while(unread_headers)
  list(POP_FRONT unread_headers header)
  if(header IN_LIST installed_headers)
    continue()
  endif()
  list(APPEND installed_headers "${header}")
  cmake_path(GET header PARENT_PATH folder)
  install(FILES "src/${header}" DESTINATION "${cubind_include_dir}/${folder}")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "src/${header}")
  file(STRINGS "src/${header}" includes REGEX "^#include \"cubind/")
  list(TRANSFORM includes REPLACE "^#include \"([^\"]+)\".*" "\\1")
  list(APPEND unread_headers ${includes})
endwhile()

install(TARGETS cubind EXPORT cubind LIBRARY DESTINATION "${cubind_lib_dir}" INCLUDES DESTINATION "${cubind_include_dir}")
install(EXPORT cubind NAMESPACE cubind:: FILE cubindConfig.cmake DESTINATION "${cubind_lib_dir}/cmake/cubind")
# A program's source goes on compiling with every later version.
write_basic_package_version_file(cubindConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES "${PROJECT_BINARY_DIR}/cubindConfigVersion.cmake" DESTINATION "${cubind_lib_dir}/cmake/cubind")
