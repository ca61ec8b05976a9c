# ./run emulate builds `emulation`, and runs the tests of the configuration Emulate.
find_library(BOOST_CONTEXT_LIBRARY boost_context)
if(NOT BOOST_CONTEXT_LIBRARY)
  return()
endif()

add_library(gpu_test_cases OBJECT)
tapeformer_sources(gpu_test_cases kernels_test.cpp program_test.cpp recipes_test.cpp training_test.cpp)
target_link_libraries(gpu_test_cases PUBLIC kernel_tests)
# The programs here find the configs and the real plug-in beside themselves.
file(CREATE_LINK ${PROJECT_SOURCE_DIR}/configs ${CMAKE_CURRENT_BINARY_DIR}/configs SYMBOLIC)
file(CREATE_LINK ../../libtapeformer_cuda.so ${CMAKE_CURRENT_BINARY_DIR}/libtapeformer_cuda.so SYMBOLIC)

add_executable(compare_step compare_step.cpp)
target_link_libraries(compare_step PRIVATE tapeformer_train fmt::fmt nlohmann_json::nlohmann_json)
target_compile_options(compare_step PRIVATE -Og)

add_library(emulator OBJECT)
tapeformer_sources(emulator emulator/cublas.cpp emulator/runtime.cpp emulator/threads.cpp emulator/warp_ops.cpp)
target_include_directories(emulator PUBLIC ${PROJECT_SOURCE_DIR} emulator)
target_include_directories(emulator SYSTEM PUBLIC ${TAPEFORMER_CUDA_ROOT}/include)
target_compile_options(emulator PUBLIC -Wno-unknown-pragmas -fno-strict-aliasing)
target_link_libraries(emulator PUBLIC ${BOOST_CONTEXT_LIBRARY})

add_custom_target(emulation DEPENDS tapeformer compare_step)
set(plain_flags -O2)
set(asan_flags -O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all)
set(tsan_flags -O1 -g1 -fsanitize=thread)
foreach(kind plain asan tsan)
  add_library(emulated_${kind} MODULE emulated_plugin.cpp)
  add_executable(planted_${kind} planted_faults.cpp)
  foreach(target emulated_${kind} planted_${kind})
    target_compile_options(${target} PRIVATE ${${kind}_flags})
    target_link_libraries(${target} PRIVATE emulator ${${kind}_flags})
    if(NOT kind STREQUAL plain)
      set_target_properties(${target} PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
    endif()
  endforeach()
  add_executable(gpu_tests_${kind})
  target_link_libraries(gpu_tests_${kind} PRIVATE gpu_test_cases kernel_tests ${${kind}_flags})
  add_dependencies(emulation emulated_${kind} planted_${kind} gpu_tests_${kind})
endforeach()

# ThreadSanitizer needs addresses that are not randomised.
function(emulated_test name kind filter)
  add_test(NAME Emulated.${name} CONFIGURATIONS Emulate
           COMMAND setarch -R $<TARGET_FILE:gpu_tests_${kind}> --gtest_filter=${filter} --gtest_brief=1)
  set_tests_properties(Emulated.${name} PROPERTIES TIMEOUT 900 ENVIRONMENT
    "TAPEFORMER_CUDA_PLUGIN=$<TARGET_FILE:emulated_${kind}>;OMP_THREAD_LIMIT=1;ASAN_OPTIONS=detect_leaks=0;${ARGN}")
endfunction()
emulated_test(Races tsan *KernelTest*)
emulated_test(Overruns asan *KernelTest*:*Steps*)
emulated_test(InOrder plain *)
emulated_test(InReverse plain *KernelTest*:*Steps* TAPEFORMER_EMULATOR_REVERSED=1)

add_test(NAME Emulated.FirstContact CONFIGURATIONS Emulate
         COMMAND python3 ${CMAKE_CURRENT_SOURCE_DIR}/contact/rehearsal_test.py)
set_tests_properties(Emulated.FirstContact PROPERTIES TIMEOUT 900 ENVIRONMENT
  "BUILD_FOLDER=${PROJECT_BINARY_DIR};TAPEFORMER_CUDA_PLUGIN=$<TARGET_FILE:emulated_plain>")

if(TARGET python_package)
  add_dependencies(emulation python_package)
  add_test(NAME Emulated.Python CONFIGURATIONS Emulate
           COMMAND ${Python_EXECUTABLE} ${CMAKE_CURRENT_SOURCE_DIR}/python_test.py)
  set_tests_properties(Emulated.Python PROPERTIES TIMEOUT 900 ENVIRONMENT
    "PYTHONPATH=${PROJECT_BINARY_DIR}/python;TAPEFORMER_CUDA_PLUGIN=$<TARGET_FILE:emulated_plain>")
endif()

function(planted_fault kind fault sign)
  add_test(NAME Emulated.Planted.${kind}.${fault} CONFIGURATIONS Emulate
           COMMAND sh -c "setarch -R $<TARGET_FILE:planted_${kind}> ${fault}; echo status $?")
  set_tests_properties(Emulated.Planted.${kind}.${fault} PROPERTIES PASS_REGULAR_EXPRESSION "${sign}")
endfunction()
foreach(kind plain asan tsan)
  planted_fault(${kind} none "^all is well\nstatus 0")
endforeach()
planted_fault(plain missing_barrier "the values are wrong")
planted_fault(tsan missing_barrier "data race")
planted_fault(tsan race "data race")
planted_fault(plain early_read "the values are wrong")
planted_fault(plain stale_graph "freed after this graph")
planted_fault(plain divergence "threads diverge")
planted_fault(plain overrun "past the end of its array")
planted_fault(asan unchecked_overrun "use-after-poison")
planted_fault(plain host_read "status 139")
