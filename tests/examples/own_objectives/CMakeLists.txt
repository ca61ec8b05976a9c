# A project of its own: copy this folder anywhere. It uses an installed tapeformer.
cmake_minimum_required(VERSION 3.23)
project(own_objectives LANGUAGES CXX)

if(PROJECT_IS_TOP_LEVEL)
  find_package(tapeformer REQUIRED COMPONENTS train)
endif()

add_executable(objectives objectives.cpp)
target_link_libraries(objectives PRIVATE tapeformer::train)
