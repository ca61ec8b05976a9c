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
find_library(ZSTD_LIBRARY zstd REQUIRED)
find_package(FastFloat REQUIRED)

add_library(tapeformer_train STATIC)
add_library(tapeformer::train ALIAS tapeformer_train)
set_target_properties(tapeformer_train PROPERTIES EXPORT_NAME train)
file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
list(FILTER sources EXCLUDE REGEX "/train/(cli/main|python/[a-z_]*).cpp$")
tapeformer_sources(tapeformer_train ${sources})
target_sources(tapeformer_train PUBLIC FILE_SET HEADERS BASE_DIRS ${PROJECT_SOURCE_DIR}
               FILES tapeformer.h data/batch.h data/dataset.h data/example.h
                     tasks/judged_metrics.h tasks/loss.h tasks/prompting.h tasks/rewards.h tasks/task.h models/compute.h models/model.h)
target_link_libraries(tapeformer_train PUBLIC tapeformer_nn tapeformer_optim PRIVATE fmt::fmt
  protobuf::libprotobuf-lite ${YAML_CPP_LIBRARIES} Iconv::Iconv ZLIB::ZLIB ${PCRE2_LIBRARY}
  ${UTF8PROC_LIBRARY} ${ZSTD_LIBRARY} $<BUILD_INTERFACE:FastFloat::fast_float>
  $<BUILD_INTERFACE:CLI11::CLI11> $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
target_compile_definitions(tapeformer_train PRIVATE TAPEFORMER_VERSION="${PROJECT_VERSION}"
  TAPEFORMER_LIBRARIES="Highway ${hwy_VERSION}, Protocol Buffers ${Protobuf_VERSION}, yaml-cpp ${yaml-cpp_VERSION}"
  INTERFACE $<INSTALL_INTERFACE:TAPEFORMER_CONFIGS="$<INSTALL_PREFIX>/share/tapeformer/configs">)
if(NOT PROJECT_IS_TOP_LEVEL)
  target_compile_definitions(tapeformer_train INTERFACE
                             $<BUILD_INTERFACE:TAPEFORMER_CONFIGS="${PROJECT_SOURCE_DIR}/configs">)
endif()
# GCC 12 sees an overlap that is not there in std::string's operator+.
target_compile_options(tapeformer_train PRIVATE $<$<CONFIG:Release>:-O2>
                       $<$<CXX_COMPILER_ID:GNU>:-Wno-restrict>)

set(MPI_CXX_SKIP_MPICXX ON)
set(CMAKE_FIND_USE_SYSTEM_ENVIRONMENT_PATH ON)  # the MPI whose launcher is on the PATH
find_package(MPI COMPONENTS CXX)  # -DCMAKE_DISABLE_FIND_PACKAGE_MPI=ON builds without it
if(MPI_FOUND)
  target_link_libraries(tapeformer_train PRIVATE MPI::MPI_CXX)
  target_compile_definitions(tapeformer_train PRIVATE TAPEFORMER_MPI)
endif()

file(GLOB_RECURSE protos CONFIGURE_DEPENDS *.proto)
set(generated ${PROJECT_BINARY_DIR}/generated)
file(MAKE_DIRECTORY ${generated})
target_include_directories(tapeformer_train SYSTEM PRIVATE ${generated})
foreach(proto ${protos})
  cmake_path(GET proto STEM stem)
  cmake_path(GET proto PARENT_PATH folder)
  add_custom_command(OUTPUT ${generated}/${stem}.pb.cc ${generated}/${stem}.pb.h DEPENDS ${proto}
                     COMMAND protobuf::protoc --cpp_out ${generated} -I ${folder} ${proto})
  target_sources(tapeformer_train PRIVATE ${generated}/${stem}.pb.h)
  list(APPEND messages ${generated}/${stem}.pb.cc)
endforeach()
tapeformer_write_unit(${generated}/messages.cc "${messages}")
target_sources(tapeformer_train PRIVATE ${generated}/messages.cc)
set_source_files_properties(${generated}/messages.cc PROPERTIES COMPILE_OPTIONS "-w;-O1")

# The fixed parts of an exported modelling file are Python, which the library holds as a string.
file(READ formats/modeling/modeling_parts.py modeling_parts)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS formats/modeling/modeling_parts.py)
file(CONFIGURE OUTPUT ${generated}/modeling_parts.inc @ONLY CONTENT "R\"python(@modeling_parts@)python\"")

add_executable(tapeformer cli/main.cpp)
set_target_properties(tapeformer PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}
                      INSTALL_RPATH_USE_LINK_PATH ON)
target_link_libraries(tapeformer PRIVATE tapeformer_train)

if(TAPEFORMER_PYTHON)
  add_subdirectory(python)
endif()

# The component `train` of the CMake package. A project that does not ask for it needs none of this.
install(TARGETS tapeformer_train EXPORT tapeformer_train
        FILE_SET HEADERS DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/tapeformer)
install(EXPORT tapeformer_train NAMESPACE tapeformer:: FILE train-targets.cmake
        DESTINATION ${package_folder})
file(CONFIGURE OUTPUT train.cmake @ONLY CONTENT [[
find_package(Protobuf CONFIG QUIET HINTS "@Protobuf_DIR@" NO_SYSTEM_ENVIRONMENT_PATH)
if(NOT Protobuf_FOUND)
  set(Protobuf_LITE_LIBRARY "@Protobuf_LITE_LIBRARY_RELEASE@" CACHE FILEPATH "")
  find_dependency(Protobuf MODULE)
endif()
find_dependency(yaml-cpp HINTS "@yaml-cpp_DIR@")
find_dependency(Iconv)
find_dependency(ZLIB)
if("@MPI_FOUND@")
  set(MPI_CXX_SKIP_MPICXX ON)
  find_dependency(MPI COMPONENTS CXX)
endif()
include(${CMAKE_CURRENT_LIST_DIR}/train-targets.cmake)
]])
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/train.cmake DESTINATION ${package_folder})

file(CREATE_LINK ${PROJECT_SOURCE_DIR}/configs ${PROJECT_BINARY_DIR}/configs SYMBOLIC)
install(TARGETS tapeformer)
install(DIRECTORY ../configs DESTINATION share/tapeformer FILES_MATCHING PATTERN *.yaml)
