# Builds on its own against an installed instep, or as part of instep's tree.
cmake_minimum_required(VERSION 3.20)
project(instep_example LANGUAGES CXX)

if(NOT TARGET instep::instep)
  find_package(instep REQUIRED)
endif()
add_executable(logistic_regression logistic_regression.cpp)
target_link_libraries(logistic_regression PRIVATE instep::instep)
