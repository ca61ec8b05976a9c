# The library and its kernel tests alone, which need few packages, for arm.sh to cross-build.
cmake_minimum_required(VERSION 3.23)
project(kernel_tests LANGUAGES CXX)

add_subdirectory(../.. tapeformer EXCLUDE_FROM_ALL)
find_package(fmt REQUIRED)
find_package(GTest REQUIRED)

file(GLOB sources ../core/*.cpp)
# The first two use the program, and Arm has no kernel for the third.
list(FILTER sources EXCLUDE REGEX "/(core|platform|int16)_test.cpp$")
add_executable(kernel_tests ${sources} ../difference.cpp)
set_target_properties(kernel_tests PROPERTIES UNITY_BUILD ON)
target_compile_options(kernel_tests PRIVATE -O1)
target_link_libraries(kernel_tests PRIVATE tapeformer::tapeformer fmt::fmt GTest::gmock GTest::gtest_main)
