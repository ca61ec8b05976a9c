find_package(GTest REQUIRED)
find_package(nlohmann_json REQUIRED)

# What the tests of the CPU and those of the GPU share.
set(shared_sources core/attention_test.cpp core/general_ops_test.cpp core/kernels_test.cpp
                   core/mix_test.cpp core/optimizer_test.cpp core/reference.cpp core/shapes_test.cpp
                   difference.cpp support.cpp)
add_library(kernel_tests OBJECT ${shared_sources})
set_target_properties(kernel_tests PROPERTIES UNITY_BUILD ${TAPEFORMER_UNITY})
target_link_libraries(kernel_tests PUBLIC tapeformer_train GTest::gmock GTest::gtest_main fmt::fmt
                      nlohmann_json::nlohmann_json)
target_compile_definitions(kernel_tests PUBLIC SOURCE_FOLDER="${PROJECT_SOURCE_DIR}"
                           PROGRAM="$<TARGET_FILE:tapeformer>")
# Compiling the tests takes longer than running them, but for the kernels' references.
target_compile_options(kernel_tests PRIVATE -Og INTERFACE -O0)

file(GLOB sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}
     *.cpp core/*.cpp autograd/*.cpp optim/*.cpp nn/*.cpp train/*.cpp)
list(REMOVE_ITEM sources ${shared_sources})
list(TRANSFORM sources PREPEND ${CMAKE_CURRENT_SOURCE_DIR}/)
add_executable(tapeformer_tests)
tapeformer_sources(tapeformer_tests ${sources})
target_link_libraries(tapeformer_tests PRIVATE kernel_tests)
set(public_headers "")
foreach(layer core autograd optim nn train)
  string(APPEND public_headers "$<JOIN:$<TARGET_PROPERTY:tapeformer_${layer},HEADER_SET>,\n>\n")
endforeach()
file(GENERATE OUTPUT public_headers.txt CONTENT "${public_headers}")
target_compile_definitions(tapeformer_tests PRIVATE SIDE_PROGRAM=PROGRAM PARALLEL_PROGRAM="$<TARGET_FILE:parallel>"
                           OBJECTIVES_PROGRAM="$<TARGET_FILE:objectives>"
                           PUBLIC_HEADER_LIST="${CMAKE_CURRENT_BINARY_DIR}/public_headers.txt")
add_dependencies(tapeformer_tests tapeformer parallel objectives)

include(GoogleTest)
# Idle threads sleep, so that tests can run side by side on a few cores.
gtest_discover_tests(tapeformer_tests NO_PRETTY_VALUES DISCOVERY_TIMEOUT 60
                     PROPERTIES ENVIRONMENT OMP_WAIT_POLICY=passive TIMEOUT 600)

# The side of the platform that macOS takes. Linked first, it stands in for the library's Linux side.
add_library(posix_side OBJECT ../core/platform/posix.cpp)
target_include_directories(posix_side PRIVATE ${PROJECT_SOURCE_DIR})
add_executable(tapeformer_posix ../train/cli/main.cpp)
set_target_properties(tapeformer_posix PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
target_link_libraries(tapeformer_posix PRIVATE posix_side tapeformer_train)
add_executable(posix_tests core/platform_test.cpp)
target_link_libraries(posix_tests PRIVATE posix_side kernel_tests)
target_compile_definitions(posix_tests PRIVATE POSIX_SIDE SIDE_PROGRAM="$<TARGET_FILE:tapeformer_posix>")
add_dependencies(posix_tests tapeformer tapeformer_posix)
add_test(NAME Platform.Posix COMMAND posix_tests --gtest_filter=Platform.*)

# Small programs that the Python tests and benchmarks run.
foreach(source interop/shaken_model.cpp interop/training_trace.cpp interop/ablated_head.cpp
               interop/encode_texts.cpp interop/own_blocks.cpp bench/bare_matmul.cpp)
  cmake_path(GET source STEM helper)
  add_executable(${helper} ${source})
  target_link_libraries(${helper} PRIVATE tapeformer_train fmt::fmt nlohmann_json::nlohmann_json)
  target_compile_options(${helper} PRIVATE -O0)
endforeach()

if(TARGET tapeformer_cuda)
  add_subdirectory(cuda EXCLUDE_FROM_ALL)
endif()
add_subdirectory(examples)
add_subdirectory(examples/own_objectives)
add_subdirectory(examples/parallel_block)

# The fuzz preset links this with libFuzzer. Other builds only compile it, to keep it current.
if(CMAKE_CXX_FLAGS MATCHES fuzzer-no-link)
  add_executable(fuzz_readers fuzz/readers.cpp)
  target_link_options(fuzz_readers PRIVATE -fsanitize=fuzzer)
else()
  add_library(fuzz_readers OBJECT fuzz/readers.cpp)
  target_compile_options(fuzz_readers PRIVATE -O0)
endif()
target_link_libraries(fuzz_readers PRIVATE tapeformer_train fmt::fmt)
