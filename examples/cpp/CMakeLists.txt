cmake_minimum_required(VERSION 3.25)
project(cubind_example LANGUAGES CXX)

find_package(cubind 0.2 REQUIRED)
add_executable(example main.cpp)
target_link_libraries(example PRIVATE cubind::cubind)
