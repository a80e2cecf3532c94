# krn_add_kernels(target SOURCES file.krn... BACKEND cpu|cuda|opencl
#                 [CHECK off|bounds|full] [CPU name] [WITH name=value...] [VJP name:input...] [FAST_MATH])
# Builds each file as `krn build` does, and links it to the target, which is made if there is none.

include("${CMAKE_CURRENT_LIST_DIR}/linking.cmake")
# From site-packages/krn/backends/export/cmake up to the environment's bin.
find_program(KRN_EXECUTABLE krn HINTS "${CMAKE_CURRENT_LIST_DIR}/../../../../../../../bin" REQUIRED)
cmake_policy(SET CMP0116 NEW)

macro(krn_add_kernels target)
  cmake_parse_arguments(_krn "FAST_MATH" "BACKEND;CHECK;CPU" "SOURCES;WITH;VJP" ${ARGN})
  if(_krn_UNPARSED_ARGUMENTS OR NOT _krn_SOURCES OR NOT _krn_BACKEND)
    message(FATAL_ERROR "usage: krn_add_kernels(target SOURCES file.krn... BACKEND cpu|cuda|opencl)")
  endif()
  list(TRANSFORM _krn_WITH PREPEND "--with=" OUTPUT_VARIABLE _krn_flags)
  list(TRANSFORM _krn_VJP PREPEND "--vjp=")
  list(APPEND _krn_flags ${_krn_VJP})
  if(NOT DEFINED _krn_CHECK)
    set(_krn_CHECK bounds)
  endif()
  list(APPEND _krn_flags "--target=${_krn_BACKEND}" "--check=${_krn_CHECK}")
  if(_krn_CPU)
    list(APPEND _krn_flags "--cpu=${_krn_CPU}")
  endif()
  if(_krn_FAST_MATH)
    list(APPEND _krn_flags --fast-math)
  endif()
  if(NOT TARGET ${target})
    add_library(${target} INTERFACE)
  endif()
  foreach(_krn_source IN LISTS _krn_SOURCES)
    get_filename_component(_krn_source "${_krn_source}" ABSOLUTE)
    get_filename_component(_krn_name "${_krn_source}" NAME_WLE)
    string(MAKE_C_IDENTIFIER "${_krn_name}" _krn_name)
    set(_krn_library "${target}_krn_${_krn_name}")
    set(_krn_out "${CMAKE_CURRENT_BINARY_DIR}/${_krn_library}")
    _krn_add_library(${_krn_library} "${_krn_out}/${_krn_name}" "${_krn_BACKEND}" ${_krn_FAST_MATH})
    get_target_property(_krn_files ${_krn_library} SOURCES)
    add_custom_command(
      OUTPUT ${_krn_files} "${_krn_out}/${_krn_name}.h" "${_krn_out}/${_krn_name}_host.h"
      COMMAND "${KRN_EXECUTABLE}" build "${_krn_source}" "--name=${_krn_name}" -o "${_krn_out}" ${_krn_flags}
              --depfile "${_krn_out}/${_krn_name}.d"
      DEPENDS "${_krn_source}"
      DEPFILE "${_krn_out}/${_krn_name}.d"
      VERBATIM)
    # Properties work whichever form of target_link_libraries the project uses for this target.
    set_property(TARGET ${target} APPEND PROPERTY INTERFACE_LINK_LIBRARIES ${_krn_library})
    get_target_property(_krn_type ${target} TYPE)
    if(NOT _krn_type STREQUAL "INTERFACE_LIBRARY")
      set_property(TARGET ${target} APPEND PROPERTY LINK_LIBRARIES ${_krn_library})
    endif()
  endforeach()
endmacro()
