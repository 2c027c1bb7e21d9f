# Built against an installed cubind, as a user's program is. It needs none of CUDA's headers.
cmake_minimum_required(VERSION 3.25)
project(cubind_benchmarks LANGUAGES CXX)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
find_package(cubind REQUIRED)
add_executable(launch launch.cpp)
target_link_libraries(launch PRIVATE cubind::cubind ${CMAKE_DL_LIBS})
