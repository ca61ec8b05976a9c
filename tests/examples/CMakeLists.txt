# Also a project of its own: copy this folder anywhere. It uses an installed tapeformer, or fetches
# one from the git URL given as -DTAPEFORMER_REPOSITORY.
cmake_minimum_required(VERSION 3.23)
project(tapeformer_examples LANGUAGES CXX)

if(TAPEFORMER_REPOSITORY)
  include(FetchContent)
  FetchContent_Declare(tapeformer GIT_REPOSITORY ${TAPEFORMER_REPOSITORY} GIT_TAG main)
  FetchContent_MakeAvailable(tapeformer)
elseif(PROJECT_IS_TOP_LEVEL)
  find_package(tapeformer REQUIRED)
endif()

enable_testing()
foreach(example fit_a_line custom_op custom_block)
  add_executable(${example} ${example}.cpp)
  target_link_libraries(${example} PRIVATE tapeformer::tapeformer)
  add_test(NAME Examples.${example} COMMAND ${example})
  set_tests_properties(Examples.${example} PROPERTIES ENVIRONMENT OMP_WAIT_POLICY=passive)
endforeach()
