cmake_minimum_required(VERSION 3.25)
file(STRINGS pyproject.toml version_line REGEX "^version = ")
string(REGEX MATCH "[0-9]+[.][0-9]+[.][0-9]+" version "${version_line}")
project(cubind VERSION ${version} LANGUAGES CXX)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS pyproject.toml)

option(CUBIND_PYTHON "Build the Python extension" OFF)
option(CUBIND_TESTS "Build the C++ tests and the stand-in driver" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
set(CUBIND_WARNINGS -Wall -Wextra -Wno-missing-field-initializers)
if(CMAKE_UNITY_BUILD)
  # g++ takes each source for a header then.
  list(APPEND CUBIND_WARNINGS $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
endif()

if(CUBIND_PYTHON)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module
               OPTIONAL_COMPONENTS Development.SABIModule)
endif()
# The build's dependencies may be wheels.
set(python_path "")
if(Python_EXECUTABLE)
  execute_process(COMMAND "${Python_EXECUTABLE}" -c "import sys; print(*filter(None, sys.path), sep=';')"
                  OUTPUT_VARIABLE python_path OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
endif()
find_package(Threads REQUIRED)
include(cmake/FindCuda.cmake)
include(cmake/FindTvmFfi.cmake)
include(cmake/Embed.cmake)
include(cmake/Sanitizers.cmake)

# The sources of the named layers. Globbing lets a new op be one folder.
function(cubind_sources result)
  list(TRANSFORM ARGN REPLACE "(.+)" "${PROJECT_SOURCE_DIR}/src/cubind/\\1/*.cpp")
  file(GLOB_RECURSE found CONFIGURE_DEPENDS ${ARGN})
  set(${result} ${found} PARENT_SCOPE)
endfunction()

# Parsing these takes a third of most files' time.
function(cubind_precompile_headers target)
  target_precompile_headers(${target} PRIVATE <algorithm> <filesystem> <functional> <map> <memory> <mutex> <optional>
                            <span> <sstream> <string> <variant> <vector> ${ARGN})
endfunction()

# The lower layers also serve the program that compiles the portable kernels.
cubind_sources(lower_sources base plan driver)
add_library(cubind_lower OBJECT ${lower_sources})
target_include_directories(cubind_lower PUBLIC src)
target_include_directories(cubind_lower SYSTEM PRIVATE ${CUBIND_CUDA_INCLUDE_DIRS} ${CUBIND_TVM_FFI_INCLUDE_DIR})
target_compile_options(cubind_lower PUBLIC ${CUBIND_WARNINGS} -fno-semantic-interposition)
target_link_libraries(cubind_lower PUBLIC Threads::Threads ${CMAKE_DL_LIBS})
cubind_precompile_headers(cubind_lower)

add_executable(cubind_precompile EXCLUDE_FROM_ALL cmake/precompile.cpp)
target_link_libraries(cubind_precompile PRIVATE cubind_lower)

cubind_embed_matching(embedded_headers embedded_headers "${PROJECT_SOURCE_DIR}/src" *.cu*)
cubind_embed_portable_kernels(embedded_images)
cubind_embed_matching(embedded_tunings embedded_tunings "${PROJECT_SOURCE_DIR}/src/cubind/dispatch/shipped" *.json)
cubind_sources(upper_sources jit emulator runtime dispatch ops tools)
add_library(cubind SHARED ${upper_sources} ${embedded_headers} ${embedded_images} ${embedded_tunings})
add_library(cubind::cubind ALIAS cubind)
# Lets the compiler vectorize loops that choose between floats. No result changes.
set_source_files_properties(src/cubind/ops/cast/cpu/backend.cpp src/cubind/ops/cast/cpu/prologue.cpp
                            PROPERTIES COMPILE_OPTIONS -fno-trapping-math SKIP_PRECOMPILE_HEADERS ON)
# Each has its own meaning for the header that they share.
file(GLOB_RECURSE isa_sources src/cubind/ops/*_avx*.cpp)
set_source_files_properties(${isa_sources} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
cubind_precompile_headers(cubind)
target_include_directories(cubind PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/src>)
target_compile_features(cubind PUBLIC cxx_std_20)
target_link_libraries(cubind PRIVATE cubind_lower)
# Loaded kernels, threads and registered handlers outlive any dlclose.
target_link_options(cubind PRIVATE LINKER:-z,nodelete)

if(CUBIND_PYTHON)
  find_package(nanobind CONFIG REQUIRED HINTS ${python_path})
  find_path(CUBIND_XLA_INCLUDE_DIR xla/ffi/api/ffi.h HINTS ${python_path} PATH_SUFFIXES jaxlib/include REQUIRED
            DOC "The XLA FFI headers of the oldest supported jaxlib")
  cubind_sources(frontend_sources frontends)
  # From Python 3.12 on, one build serves every later version.
  nanobind_add_module(_core STABLE_ABI NB_STATIC NB_SUPPRESS_WARNINGS NB_DOMAIN cubind ${frontend_sources})
  # nanobind builds for size, but these are on the path of every eager call.
  set(eager_sources call_key dlpack eager framework launcher launcher_family)
  list(TRANSFORM eager_sources REPLACE "(.+)" "src/cubind/frontends/python/\\1.cpp")
  set_source_files_properties(${eager_sources} PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Release>:-O2>
                              SKIP_PRECOMPILE_HEADERS ON)
  cubind_precompile_headers(_core <nanobind/nanobind.h>)
  target_include_directories(_core SYSTEM PRIVATE ${CUBIND_XLA_INCLUDE_DIR} ${CUBIND_TVM_FFI_INCLUDE_DIR})
  target_compile_options(_core PRIVATE ${CUBIND_WARNINGS})
  target_compile_definitions(_core PRIVATE CUBIND_VERSION="${PROJECT_VERSION}")
  target_link_libraries(_core PRIVATE cubind)
  set_target_properties(_core PROPERTIES INSTALL_RPATH "$ORIGIN/lib" LIBRARY_OUTPUT_DIRECTORY extension)
  add_custom_command(TARGET _core POST_BUILD BYPRODUCTS _core.pyi
                     COMMAND Python::Interpreter -m nanobind.stubgen --quiet --include-private -i extension -m _core
                             -o _core.pyi)
  # An extension of another build would not fit this libcubind, and Python prefers one that is named for its version.
  install(CODE [[
    file(GLOB others "$ENV{DESTDIR}${CMAKE_INSTALL_PREFIX}/cubind/_core.*.so")
    list(FILTER others EXCLUDE REGEX "/$<TARGET_FILE_NAME:_core>$")
    foreach(other IN LISTS others)
      file(REMOVE "${other}")
    endforeach()]])
  install(TARGETS _core LIBRARY DESTINATION cubind)
  install(FILES "${PROJECT_BINARY_DIR}/_core.pyi" DESTINATION cubind)
endif()
include(cmake/Install.cmake)

if(CUBIND_TESTS)
  enable_testing()
  add_subdirectory(tests/fuzz)
  add_subdirectory(tests/cpp)
endif()
