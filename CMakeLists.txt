cmake_minimum_required(VERSION 3.23)
project(tapeformer VERSION 0.1.0 LANGUAGES CXX
        DESCRIPTION "Trains small transformers from YAML files, fast, on a CPU")

option(TAPEFORMER_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})
option(TAPEFORMER_WERROR "Treat warnings as errors" OFF)
if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

# Designated initialisers that leave fields at their defaults are the project's keyword arguments.
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers -fno-semantic-interposition
                    $<$<BOOL:${TAPEFORMER_WERROR}>:-Werror>)

find_package(OpenMP REQUIRED)
find_package(fmt REQUIRED)
find_package(hwy REQUIRED)
# Debian's package file for oneDNN demands OpenCL's headers, which the CPU engine does not need.
find_path(DNNL_INCLUDE_DIR oneapi/dnnl/dnnl.hpp REQUIRED)
find_library(DNNL_LIBRARY dnnl REQUIRED)

# One library for each layer: every source under its folder, and the headers that users may include.
function(tapeformer_layer name)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${name}/*.cpp)
  list(FILTER sources EXCLUDE REGEX "/train/cli/[^/]*$")
  list(TRANSFORM ARGN PREPEND ${name}/)
  add_library(tapeformer_${name} STATIC ${sources})
  add_library(tapeformer::${name} ALIAS tapeformer_${name})
  set_target_properties(tapeformer_${name} PROPERTIES EXPORT_NAME ${name})
  if(ARGN)
    target_sources(tapeformer_${name} PUBLIC FILE_SET HEADERS BASE_DIRS ${PROJECT_SOURCE_DIR}
                   FILES ${ARGN})
  endif()
  target_compile_features(tapeformer_${name} PUBLIC cxx_std_20)
  target_link_libraries(tapeformer_${name} PRIVATE fmt::fmt)
endfunction()

tapeformer_layer(core device.h error.h options.h random.h shape.h tensor.h)
target_include_directories(tapeformer_core SYSTEM PRIVATE ${DNNL_INCLUDE_DIR})
target_link_libraries(tapeformer_core PRIVATE ${DNNL_LIBRARY} hwy::hwy OpenMP::OpenMP_CXX)
target_compile_options(tapeformer_core PRIVATE -fno-math-errno)
# The kernels keep vectors in arrays, which Arm's sizeless SVE vectors do not allow; NEON serves.
target_compile_definitions(tapeformer_core PRIVATE
  "HWY_DISABLED_TARGETS=(HWY_SSSE3|HWY_SVE|HWY_SVE2|HWY_SVE_256|HWY_SVE2_128)")

tapeformer_layer(autograd gradient_check.h ops.h parameters.h tape.h var.h)
target_link_libraries(tapeformer_autograd PUBLIC tapeformer_core)

tapeformer_layer(optim optimizer.h schedule.h)
target_link_libraries(tapeformer_optim PUBLIC tapeformer_autograd)

tapeformer_layer(nn block.h config.h generation.h kv_cache.h layers.h module.h sublayers.h
                 transformer.h)
target_link_libraries(tapeformer_nn PUBLIC tapeformer_autograd)

# Protobuf's own package file knows about Abseil. Debian ships none, and CMake's module serves there.
find_package(Protobuf CONFIG QUIET)
if(NOT Protobuf_FOUND)
  find_package(Protobuf MODULE REQUIRED)
endif()
find_package(CLI11 REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(yaml-cpp REQUIRED)
find_package(Iconv REQUIRED)
find_package(ZLIB REQUIRED)
find_library(PCRE2_LIBRARY pcre2-8 REQUIRED)
find_library(UTF8PROC_LIBRARY utf8proc REQUIRED)

# Configs, data and the run loop are the program's own, so this layer has no public headers.
tapeformer_layer(train)
target_link_libraries(tapeformer_train PUBLIC tapeformer_nn tapeformer_optim PRIVATE
  protobuf::libprotobuf-lite nlohmann_json::nlohmann_json ${YAML_CPP_LIBRARIES} Iconv::Iconv
  ZLIB::ZLIB ${PCRE2_LIBRARY} ${UTF8PROC_LIBRARY})
# Nothing here is a hot loop, and it compiles in two thirds of the time.
target_compile_options(tapeformer_train PRIVATE $<$<CONFIG:Release>:-O1>)

file(GLOB_RECURSE protos CONFIGURE_DEPENDS train/*.proto)
set(generated ${PROJECT_BINARY_DIR}/generated)
file(MAKE_DIRECTORY ${generated})
target_include_directories(tapeformer_train SYSTEM PRIVATE ${generated})
foreach(proto ${protos})
  cmake_path(GET proto STEM stem)
  cmake_path(GET proto PARENT_PATH folder)
  add_custom_command(OUTPUT ${generated}/${stem}.pb.cc ${generated}/${stem}.pb.h DEPENDS ${proto}
                     COMMAND protobuf::protoc --cpp_out ${generated} -I ${folder} ${proto})
  target_sources(tapeformer_train PRIVATE ${generated}/${stem}.pb.cc)
  set_source_files_properties(${generated}/${stem}.pb.cc PROPERTIES COMPILE_OPTIONS -w)
endforeach()

file(GLOB commands CONFIGURE_DEPENDS train/cli/*.cpp)
add_executable(tapeformer ${commands})
target_link_libraries(tapeformer PRIVATE tapeformer_train CLI11::CLI11 fmt::fmt
                      nlohmann_json::nlohmann_json)
target_compile_definitions(tapeformer PRIVATE TAPEFORMER_VERSION="${PROJECT_VERSION}")
target_compile_options(tapeformer PRIVATE $<$<CONFIG:Release>:-O1>)

if(TAPEFORMER_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
