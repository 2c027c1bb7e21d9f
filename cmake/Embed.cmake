# Puts the device headers, the portable kernels and the tuning tables inside the library. See src/cubind/jit/embedded.h.

# A driver refuses PTX newer than itself, so build with the oldest NVRTC that is supported.
set(CUBIND_PORTABLE_TARGETS "sm_80.ptx;sm_89.ptx;sm_90.cubin" CACHE STRING "The images of each op's portable.cu")
set(CUBIND_PORTABLE_FROM "" CACHE PATH "A finished build of these sources, whose portable kernels are taken as they are")

# Writes a source file that defines `accessor`, for the files that the remaining arguments name under `root`.
function(cubind_embed result accessor root)
  set(blobs "")
  set(entries "")
  set(paths "")
  foreach(name IN LISTS ARGN)
    string(MAKE_C_IDENTIFIER "blob_${name}" blob)
    string(APPEND blobs "asm(R\"(.pushsection .rodata\n${blob}: .incbin \"${root}/${name}\"\n"
                        "${blob}_end: .byte 0\n.popsection)\");\n"
                        "extern \"C\" [[gnu::visibility(\"hidden\")]] const char ${blob}[], ${blob}_end[];\n")
    string(APPEND entries "    {\"${name}\", {${blob}, ${blob}_end}},\n")
    list(APPEND paths "${root}/${name}")
  endforeach()
  set(source "${PROJECT_BINARY_DIR}/generated/${accessor}.cpp")
  file(CONFIGURE OUTPUT "${source}" @ONLY CONTENT [[
#include <vector>

#include "cubind/jit/embedded.h"

@blobs@
std::span<const cubind::EmbeddedFile> cubind::@accessor@() {
  static const auto* files = new std::vector<EmbeddedFile>{
@entries@  };
  return *files;
}
]])
  set_source_files_properties("${source}" PROPERTIES OBJECT_DEPENDS "${paths}" SKIP_UNITY_BUILD_INCLUSION ON)
  set(${result} "${source}" PARENT_SCOPE)
endfunction()

# The same for all the files under `root` that match a pattern.
function(cubind_embed_matching result accessor root pattern)
  file(GLOB_RECURSE names CONFIGURE_DEPENDS RELATIVE "${root}" "${root}/${pattern}")
  cubind_embed(source ${accessor} "${root}" ${names})
  set(${result} "${source}" PARENT_SCOPE)
endfunction()

# Compiles SOURCE, a path under ops/, to the IMAGES that portable_binary finds under `name`. A cubin and the PTX for the
# same architecture come from one compilation.
function(cubind_portable_part name)
  cmake_parse_arguments(PARSE_ARGV 1 part "" SOURCE "IMAGES;DEFINES")
  set(source "${PROJECT_SOURCE_DIR}/src/cubind/ops/${part_SOURCE}")
  set(folder "${PROJECT_BINARY_DIR}/generated/portable/${name}")
  list(TRANSFORM part_IMAGES PREPEND "${name}/" OUTPUT_VARIABLE images)
  set_property(GLOBAL APPEND PROPERTY cubind_portable_images ${images})
  # For the emulator, which needs PTX with line information.
  list(TRANSFORM part_DEFINES REPLACE "(.+)=(.+)" "#define \\1 \\2\n" OUTPUT_VARIABLE macros)
  list(JOIN macros "" macros)
  file(CONFIGURE OUTPUT "${PROJECT_BINARY_DIR}/generated/portable_sources/${name}.cu" @ONLY
       CONTENT "@macros@#include \"cubind/ops/@part_SOURCE@\"\n")
  set_property(GLOBAL APPEND PROPERTY cubind_portable_sources "${name}.cu")
  if(CUBIND_PORTABLE_FROM)
    return()
  endif()
  file(MAKE_DIRECTORY "${folder}")
  list(TRANSFORM part_DEFINES PREPEND -D)
  list(TRANSFORM part_IMAGES REPLACE "[.].*" "" OUTPUT_VARIABLE archs)
  list(REMOVE_DUPLICATES archs)
  foreach(arch IN LISTS archs)
    set(outputs ${part_IMAGES})
    list(FILTER outputs INCLUDE REGEX "^${arch}[.]")
    list(TRANSFORM outputs PREPEND "${folder}/")
    # The program is built first, but is no dependency: every change to the lower layers relinks it.
    add_custom_command(
      OUTPUT ${outputs}
      COMMAND "${CMAKE_COMMAND}" -E env "CUBIND_NVRTC_PATH=${CUBIND_BUILD_NVRTC}" $<TARGET_FILE:cubind_precompile>
              "${source}" "${PROJECT_SOURCE_DIR}/src" "${folder}/${arch}.d" ${outputs} ${part_DEFINES}
      DEPENDS "${source}" "${PROJECT_SOURCE_DIR}/cmake/precompile.cpp"
      DEPFILE "${folder}/${arch}.d"
      COMMENT "Compiling the portable kernels of ${name} for ${arch}"
      VERBATIM)
  endforeach()
endfunction()

# A folder under ops/ has its kernels in portable.cu, or lists parts in portable.cmake.
function(cubind_embed_portable_kernels result)
  set(ops_dir "${PROJECT_SOURCE_DIR}/src/cubind/ops")
  file(GLOB_RECURSE files CONFIGURE_DEPENDS RELATIVE "${ops_dir}" "${ops_dir}/portable.cu" "${ops_dir}/portable.cmake")
  foreach(file IN LISTS files)
    cmake_path(GET file PARENT_PATH op)
    if(file MATCHES "cmake$")
      include("${ops_dir}/${file}")
    else()
      cubind_portable_part(${op} SOURCE ${file} IMAGES ${CUBIND_PORTABLE_TARGETS})
    endif()
  endforeach()
  get_property(names GLOBAL PROPERTY cubind_portable_images)
  set(build "${PROJECT_BINARY_DIR}")
  if(CUBIND_PORTABLE_FROM)
    set(build "${CUBIND_PORTABLE_FROM}")
  endif()
  cubind_embed(source embedded_images "${build}/generated/portable" ${names})
  get_property(names GLOBAL PROPERTY cubind_portable_sources)
  cubind_embed(recipes embedded_portable_sources "${PROJECT_BINARY_DIR}/generated/portable_sources" ${names})
  set(${result} "${source}" "${recipes}" PARENT_SCOPE)
endfunction()
