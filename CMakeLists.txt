cmake_minimum_required(VERSION 3.23)
project(tapeformer VERSION 0.2.0 LANGUAGES NONE
        DESCRIPTION "Trains small transformers from YAML files, fast, on a CPU")

option(TAPEFORMER_PROGRAM "Build the program and tapeformer::train, and not only the library" ${PROJECT_IS_TOP_LEVEL})
include(CMakeDependentOption)
cmake_dependent_option(TAPEFORMER_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL} TAPEFORMER_PROGRAM OFF)
option(TAPEFORMER_PYTHON "Build the Python package, which needs nanobind" OFF)
option(TAPEFORMER_CUDA "Build the CUDA plug-in, if nvcc is on the PATH" ${PROJECT_IS_TOP_LEVEL})
option(TAPEFORMER_UNITY "Compile files together, which is faster for a whole build" ON)
option(TAPEFORMER_WERROR "Treat warnings as errors" OFF)
if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

set(CMAKE_OPTIMIZE_DEPENDENCIES ON)  # a layer compiles without waiting for those below it

# Designated initialisers that leave fields at their defaults are the project's keyword arguments.
add_compile_options($<$<NOT:$<PLATFORM_ID:Darwin>>:-fno-semantic-interposition>
                    $<$<CONFIG:>:-O2>  # for a parent project that sets no build type
                    -Wall -Wextra -Wno-missing-field-initializers $<$<BOOL:${TAPEFORMER_WERROR}>:-Werror>)

if(TAPEFORMER_PROGRAM)
  include(.setup/check_packages.cmake)
endif()
enable_language(CXX)
# By default CMake looks for libraries beside each folder of the PATH, and so mixes the system's with
# those of an active conda environment. To build with such an environment, set CMAKE_PREFIX_PATH.
set(CMAKE_FIND_USE_SYSTEM_ENVIRONMENT_PATH OFF)
find_package(OpenMP REQUIRED)
find_package(fmt REQUIRED)
find_package(hwy REQUIRED)
# Debian's package file for oneDNN demands OpenCL's headers, which the CPU engine does not need.
find_path(DNNL_INCLUDE_DIR oneapi/dnnl/dnnl.hpp REQUIRED)
find_library(DNNL_LIBRARY dnnl REQUIRED)

include(.setup/units.cmake)

# One library for each layer: every source under its folder, and the headers that users may include.
function(tapeformer_layer name)
  add_library(tapeformer_${name} STATIC)
  add_library(tapeformer::${name} ALIAS tapeformer_${name})
  set_target_properties(tapeformer_${name} PROPERTIES EXPORT_NAME ${name})
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${name}/*.cpp)
  list(FILTER sources EXCLUDE REGEX "/core/platform/[a-z]*.cpp$")
  tapeformer_sources(tapeformer_${name} ${sources})
  list(TRANSFORM ARGN PREPEND ${name}/)
  target_sources(tapeformer_${name} PUBLIC FILE_SET HEADERS BASE_DIRS ${PROJECT_SOURCE_DIR}
                 FILES ${ARGN})
  target_compile_features(tapeformer_${name} PUBLIC cxx_std_20)
  target_link_libraries(tapeformer_${name} PRIVATE fmt::fmt)
  install(TARGETS tapeformer_${name} EXPORT tapeformer
          FILE_SET HEADERS DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/tapeformer)
endfunction()

include(GNUInstallDirs)
tapeformer_layer(core device.h error.h options.h random.h shape.h tensor.h)
target_sources(tapeformer_core PRIVATE core/platform/$<IF:$<PLATFORM_ID:Linux>,linux,posix>.cpp)
target_include_directories(tapeformer_core SYSTEM PRIVATE ${DNNL_INCLUDE_DIR})
target_link_libraries(tapeformer_core PRIVATE ${DNNL_LIBRARY} hwy::hwy OpenMP::OpenMP_CXX ${CMAKE_DL_LIBS})
target_compile_options(tapeformer_core PRIVATE -fno-math-errno)
# Each target takes time to compile, and the kernels gain nothing from those that are newer than AVX-512
# and NEON. Highway numbers targets from the newest, and Arm's start at bit 15.
target_compile_definitions(tapeformer_core PRIVATE
  "HWY_DISABLED_TARGETS=((HWY_AVX3-1)|HWY_SSSE3|(HWY_NEON-(1LL<<15)))")

if(TAPEFORMER_CUDA)
  add_subdirectory(core/cuda/plugin)
endif()

tapeformer_layer(autograd gradient_check.h onnx_builder.h ops.h parameters.h tape.h var.h)
target_link_libraries(tapeformer_autograd PUBLIC tapeformer_core)

tapeformer_layer(optim optimizer.h schedule.h)
target_link_libraries(tapeformer_optim PUBLIC tapeformer_autograd)

tapeformer_layer(nn block.h config.h experts.h generation.h hooks.h kv_cache.h layers.h module.h
                 own_keys.h sublayers.h token_mixing.h transformer.h)
target_link_libraries(tapeformer_nn PUBLIC tapeformer_autograd)

add_library(tapeformer_library INTERFACE)
add_library(tapeformer::tapeformer ALIAS tapeformer_library)
set_target_properties(tapeformer_library PROPERTIES EXPORT_NAME tapeformer)
target_link_libraries(tapeformer_library INTERFACE tapeformer_nn tapeformer_optim)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/tapeformer)
install(TARGETS tapeformer_library EXPORT tapeformer)
install(EXPORT tapeformer NAMESPACE tapeformer:: FILE targets.cmake DESTINATION ${package_folder})
# The hints prefer the libraries that it was built with to those of a conda environment on the PATH.
file(CONFIGURE OUTPUT tapeformer-config.cmake @ONLY CONTENT [[
include(CMakeFindDependencyMacro)
find_dependency(OpenMP)
find_dependency(fmt HINTS "@fmt_DIR@")
find_dependency(hwy HINTS "@hwy_DIR@")
include(${CMAKE_CURRENT_LIST_DIR}/targets.cmake)
if("train" IN_LIST tapeformer_FIND_COMPONENTS)
  include(${CMAKE_CURRENT_LIST_DIR}/train.cmake)
endif()
]])
include(CMakePackageConfigHelpers)
write_basic_package_version_file(tapeformer-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/tapeformer-config.cmake
              ${PROJECT_BINARY_DIR}/tapeformer-config-version.cmake DESTINATION ${package_folder})

if(TAPEFORMER_PROGRAM)
  add_subdirectory(train)
endif()
if(TAPEFORMER_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()

if(PROJECT_IS_TOP_LEVEL)
  install(FILES README.md LICENSE TYPE DOC)
  install(DIRECTORY docs TYPE DOC)
  set(CPACK_GENERATOR DEB)
  set(CPACK_PACKAGE_CONTACT "The tapeformer authors")
  set(CPACK_STRIP_FILES ON)
  set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
  set(CPACK_DEBIAN_PACKAGE_SECTION science)
  set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
  set(CPACK_DEBIAN_PACKAGE_RECOMMENDS "openmpi-bin, libdnnl-dev, libfmt-dev, libhwy-dev")
  include(CPack)
endif()
