find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir COMMAND_ERROR_IS_FATAL ANY
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

# nanobind's own code comes from its package nanobind-backend, so one binary serves every Python.
nanobind_add_module(_core BACKEND_MODULE nanobind_backend NB_DOMAIN tapeformer NB_SUPPRESS_WARNINGS)
# pip takes this spelling too, and clang-tidy does not take it for a subtraction.
get_target_property(definitions _core COMPILE_DEFINITIONS)
string(REPLACE nanobind-backend nanobind_backend definitions "${definitions}")
set_target_properties(_core PROPERTIES COMPILE_DEFINITIONS "${definitions}")
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
tapeformer_sources(_core ${sources})
target_link_libraries(_core PRIVATE tapeformer_train fmt::fmt nlohmann_json::nlohmann_json)
target_compile_definitions(_core PRIVATE TAPEFORMER_VERSION="${PROJECT_VERSION}")
# With a RUNPATH in place of an RPATH, conda's interpreter would not lend its newer libstdc++, and a
# PyTorch imported after us would fail on the system's.
target_link_options(_core PRIVATE LINKER:--exclude-libs,ALL LINKER:--disable-new-dtags)

# build/python/ holds the whole package, so PYTHONPATH=build/python tries it without installing.
set(package ${PROJECT_BINARY_DIR}/python/tapeformer)
set_target_properties(_core PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${package})
file(MAKE_DIRECTORY ${package})
file(GLOB modules CONFIGURE_DEPENDS tapeformer/*.py tapeformer/py.typed)
foreach(source ${modules} ${PROJECT_SOURCE_DIR}/configs)
  cmake_path(GET source FILENAME name)
  file(CREATE_LINK ${source} ${package}/${name} SYMBOLIC)
endforeach()
# With its metadata, `pip check` and importlib.metadata know there too what it requires. The version
# is a local one, so that pip still installs the wheel.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/pyproject.toml)
file(STRINGS ${PROJECT_SOURCE_DIR}/pyproject.toml requirements REGEX "^dependencies = ")
string(REGEX REPLACE "[^\"]*\"([^\"]+)\"]?" "Requires-Dist: \\1\n" requirements "${requirements}")
file(WRITE ${package}.dist-info/METADATA
     "Metadata-Version: 2.1\nName: tapeformer\nVersion: ${PROJECT_VERSION}+build\n${requirements}")
nanobind_add_stub(python_package MODULE tapeformer._core OUTPUT ${package}/_core.pyi
                  PYTHON_PATH ${PROJECT_BINARY_DIR}/python DEPENDS _core)

if(TARGET tapeformer_cuda)
  add_dependencies(python_package tapeformer_cuda)
  file(CREATE_LINK ${PROJECT_BINARY_DIR}/libtapeformer_cuda.so ${package}/libtapeformer_cuda.so SYMBOLIC)
endif()

if(SKBUILD)
  install(FILES ${PROJECT_BINARY_DIR}/libtapeformer_cuda.so DESTINATION tapeformer COMPONENT python OPTIONAL)
  install(TARGETS _core DESTINATION tapeformer COMPONENT python)
  install(FILES ${package}/_core.pyi DESTINATION tapeformer COMPONENT python)
  install(DIRECTORY ${PROJECT_SOURCE_DIR}/configs DESTINATION tapeformer COMPONENT python
          FILES_MATCHING PATTERN *.yaml)
endif()
