cmake_minimum_required(VERSION 3.22)  # For TEST_FILTER.

find_package(GTest QUIET)
if(NOT GTest_FOUND)
  include(FetchContent)
  FetchContent_Declare(googletest
    URL https://github.com/google/googletest/archive/refs/tags/v1.15.2.tar.gz)
  set(INSTALL_GTEST OFF)
  FetchContent_MakeAvailable(googletest)
endif()

add_library(instep_model OBJECT model.cpp)
target_link_libraries(instep_model PUBLIC instep_internals)
add_executable(instep_soak ../soak/soak.cpp)
target_link_libraries(instep_soak PRIVATE instep_model)

file(GLOB sources CONFIGURE_DEPENDS *_test.cpp memory_network.cpp ranks.cpp)
add_executable(instep_tests ${sources})
target_link_libraries(instep_tests PRIVATE instep_model GTest::gmock_main)
target_compile_options(instep_tests PRIVATE -O1)  # Halves the time to build them.
set_target_properties(instep_tests PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 8)
# GCC warns of its private types when it is included in another file.
set_source_files_properties(memory_network.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

include(GoogleTest)
gtest_discover_tests(instep_tests DISCOVERY_MODE PRE_TEST TEST_FILTER "-Huge*"
  PROPERTIES TIMEOUT 240)
# The idle checks of 256 hosts take much of two cores, and beside another such test all of them.
gtest_discover_tests(instep_tests DISCOVERY_MODE PRE_TEST TEST_FILTER "Huge*"
  PROPERTIES TIMEOUT 240 RUN_SERIAL ON LABELS slow)
