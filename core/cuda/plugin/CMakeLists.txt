# nvcc is called directly. That needs only the compiler and cuBLAS, as PyPI's packages
# have them, where CMake's own CUDA support wants a whole toolkit.
find_program(TAPEFORMER_NVCC nvcc HINTS ENV PATH)
if(TAPEFORMER_NVCC)
  file(REAL_PATH ${TAPEFORMER_NVCC} nvcc)
  cmake_path(GET nvcc PARENT_PATH root)
  cmake_path(GET root PARENT_PATH root)
  find_library(TAPEFORMER_CUBLAS libcublas.so.13 HINTS ${root}/lib64 ${root}/lib)
endif()
if(NOT TAPEFORMER_NVCC OR NOT TAPEFORMER_CUBLAS)
  message(STATUS "There is no nvcc with cuBLAS 13, so the CUDA plug-in is not built")
  return()
endif()
set(TAPEFORMER_CUDA_ROOT ${root} PARENT_SCOPE)
cmake_path(GET TAPEFORMER_CUBLAS PARENT_PATH libraries)

# Later chips compile the PTX of sm_90 when they first load it.
set(flags -std=c++20 -O2 --threads 2 -ccbin ${CMAKE_CXX_COMPILER} -I${PROJECT_SOURCE_DIR}
    -gencode arch=compute_80,code=sm_80 -gencode arch=compute_90,code=sm_90
    -gencode arch=compute_90,code=compute_90 -Xptxas --warn-on-spills
    -Xcompiler -fPIC,-fvisibility=hidden,-Wall,-Wextra)
if(TAPEFORMER_WERROR)
  list(APPEND flags -Werror all-warnings -Xptxas --warning-as-error)
endif()
# In a wheel, the libraries are those that tapeformer[cuda] installs beside the package.
set(search $ORIGIN/../nvidia/cu13/lib)
if(NOT SKBUILD)
  string(APPEND search :${libraries})
endif()

separate_arguments(link_flags UNIX_COMMAND "${CMAKE_SHARED_LINKER_FLAGS} ${CMAKE_CXX_STANDARD_LIBRARIES}")
set(plugin ${PROJECT_BINARY_DIR}/libtapeformer_cuda.so)
file(GLOB sources CONFIGURE_DEPENDS *.cu *.cuh ../calls.h ../driver.h)
add_custom_command(OUTPUT ${plugin}.o DEPENDS ${sources} VERBATIM
  COMMAND ${nvcc} ${flags} -c ${CMAKE_CURRENT_SOURCE_DIR}/plugin.cu -o ${plugin}.o)
add_custom_command(OUTPUT ${plugin} DEPENDS ${plugin}.o VERBATIM
  COMMAND ${CMAKE_CXX_COMPILER} -shared -s ${plugin}.o -o ${plugin} -L${libraries} -l:libcublas.so.13
          -l:libcublasLt.so.13 -l:libcudart.so.13 -Wl,-rpath,${search} ${link_flags})
add_custom_target(tapeformer_cuda ALL DEPENDS ${plugin})
install(FILES ${plugin} DESTINATION lib/tapeformer COMPONENT cuda EXCLUDE_FROM_ALL)
