# Builds libattn_dispatch_sm90.so, if there is an nvcc for it. Nothing else needs a compiler.
#
#   ATTN_DISPATCH_SM90=auto   build it where a suitable nvcc is found (the default)
#   ATTN_DISPATCH_SM90=on     fail without one
#   ATTN_DISPATCH_SM90=off    never build it
cmake_minimum_required(VERSION 3.24)
project(attn_dispatch LANGUAGES NONE)

set(oldest_nvcc 12.5)
set(package attn_dispatch_sm90)

string(TOLOWER "$ENV{ATTN_DISPATCH_SM90}" wanted)
if(wanted STREQUAL "")
  set(wanted auto)
elseif(NOT wanted MATCHES "^(auto|on|off)$")
  message(FATAL_ERROR "ATTN_DISPATCH_SM90 is '$ENV{ATTN_DISPATCH_SM90}'; expected auto, on or off")
endif()

# Sets `nvcc`, or else `obstacle`. Nothing is cached, so a kept build directory follows the machine.
function(find_nvcc)
  if(wanted STREQUAL "off")
    set(obstacle "ATTN_DISPATCH_SM90 was off" PARENT_SCOPE)
    return()
  elseif(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux")
    set(obstacle "it builds only on Linux" PARENT_SCOPE)
    return()
  endif()
  if(NOT "$ENV{CUDACXX}" STREQUAL "")
    find_program(found "$ENV{CUDACXX}" NO_CACHE)
  else()
    find_program(found nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda
                 PATH_SUFFIXES bin NO_CACHE)
  endif()
  if(NOT found)
    set(obstacle "no nvcc was found" PARENT_SCOPE)
    return()
  endif()
  execute_process(COMMAND "${found}" --version OUTPUT_VARIABLE banner ERROR_QUIET)
  if(NOT banner MATCHES "release ([0-9]+\\.[0-9]+)")
    set(obstacle "${found} did not report a version" PARENT_SCOPE)
  elseif(CMAKE_MATCH_1 VERSION_LESS oldest_nvcc)
    set(obstacle "nvcc was ${CMAKE_MATCH_1}, older than ${oldest_nvcc}" PARENT_SCOPE)
  else()
    set(nvcc "${found}" PARENT_SCOPE)
  endif()
endfunction()

find_nvcc()
if(NOT nvcc)
  if(wanted STREQUAL "on")
    message(FATAL_ERROR "ATTN_DISPATCH_SM90 is on, but ${obstacle}. Install the CUDA toolkit "
                        "(${oldest_nvcc} or newer), or point CUDACXX at its nvcc.")
  endif()
  message(STATUS "Not building the sm90 backend: ${obstacle}")
  # The plugin quotes this when asked why it is absent.
  file(WRITE "${CMAKE_BINARY_DIR}/not_built.txt" "${obstacle}\n")
  install(FILES "${CMAKE_BINARY_DIR}/not_built.txt" DESTINATION ${package})
  return()
endif()

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CUDA_COMPILER "${nvcc}")
# wgmma needs sm_90a alone, which CMake's own setting cannot spell in every version.
set(CMAKE_CUDA_ARCHITECTURES OFF)
enable_language(CUDA)

find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c
          "import importlib.util as u; print(u.find_spec('cutlass_library').submodule_search_locations[0])"
  OUTPUT_VARIABLE cutlass OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
if(NOT EXISTS "${cutlass}/source/include/cute")
  message(FATAL_ERROR "${Python_EXECUTABLE} has no CUTLASS headers: pip install 'nvidia-cutlass==4.2.*'")
endif()

# The slowest to compile come first, so that no core is left waiting for them.
add_library(${package} SHARED
  csrc/floyd/backward.cu csrc/floyd/forward.cu csrc/forward/forward.cu
  csrc/backward/backward.cu csrc/eight_bit/forward.cu csrc/api.cu csrc/hopper/tensor_map.cu
  csrc/schedule/pack.cu csrc/schedule/video_tables.cu)
target_include_directories(${package} PRIVATE csrc)
target_include_directories(${package} SYSTEM PRIVATE "${cutlass}/source/include")
target_compile_options(${package} PRIVATE
  -gencode=arch=compute_90a,code=sm_90a --expt-relaxed-constexpr)
# floyd's kernels trade a few spills for more warps.
set_source_files_properties(
  csrc/backward/backward.cu csrc/eight_bit/forward.cu csrc/forward/forward.cu
  PROPERTIES COMPILE_OPTIONS -Xptxas=--warn-on-spills)
# The static CUDA runtime stays hidden, so that it cannot be confused with torch's.
target_link_options(${package} PRIVATE LINKER:--exclude-libs,ALL)
set_target_properties(${package} PROPERTIES
  CUDA_STANDARD 17 CUDA_STANDARD_REQUIRED ON CUDA_RUNTIME_LIBRARY Static
  CUDA_VISIBILITY_PRESET hidden)
install(TARGETS ${package} LIBRARY DESTINATION ${package})
