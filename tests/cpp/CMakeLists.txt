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

include(GoogleTest)
gtest_discover_tests(instep_tests DISCOVERY_MODE PRE_TEST PROPERTIES TIMEOUT 240)
