# Puts the device headers and the portable kernels inside the library. See src/cubind/jit/embedded.h.

# A driver refuses PTX newer than itself, so build with the oldest NVRTC that is supported.
set(CUBIND_PORTABLE_TARGETS "sm_80.ptx;sm_89.ptx;sm_90.cubin" CACHE STRING "The images of each op's portable.cu")

file(GLOB_RECURSE cubind_device_headers CONFIGURE_DEPENDS RELATIVE "${PROJECT_SOURCE_DIR}/src"
     "${PROJECT_SOURCE_DIR}/src/cubind/*.cuh")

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
  set_source_files_properties("${source}" PROPERTIES OBJECT_DEPENDS "${paths}")
  set(${result} "${source}" PARENT_SCOPE)
endfunction()

function(cubind_embed_headers result)
  cubind_embed(source embedded_headers "${PROJECT_SOURCE_DIR}/src" ${cubind_device_headers})
  set(${result} "${source}" PARENT_SCOPE)
endfunction()

function(cubind_embed_portable_kernels result)
  set(ops_dir "${PROJECT_SOURCE_DIR}/src/cubind/ops")
  set(root "${PROJECT_BINARY_DIR}/generated/portable")
  set(names "")
  file(GLOB_RECURSE kernel_files CONFIGURE_DEPENDS RELATIVE "${ops_dir}" "${ops_dir}/*/portable.cu")
  foreach(kernel_file IN LISTS kernel_files)
    cmake_path(GET kernel_file PARENT_PATH op)
    set(headers ${cubind_device_headers})
    # A subfolder of an op has images of its own, and may include the op's headers, but for those of Hopper's kernels.
    string(REGEX MATCH "^[^/]+" top "${op}")
    list(FILTER headers INCLUDE REGEX "^cubind/(device|ops/${top}|ops/${op})/[^/]+$")
    list(FILTER headers EXCLUDE REGEX "/sm90_")
    list(TRANSFORM headers PREPEND "${PROJECT_SOURCE_DIR}/src/")
    file(MAKE_DIRECTORY "${root}/${op}")
    foreach(target IN LISTS CUBIND_PORTABLE_TARGETS)
      add_custom_command(
        OUTPUT "${root}/${op}/${target}"
        COMMAND "${CMAKE_COMMAND}" -E env "CUBIND_NVRTC_PATH=${CUBIND_BUILD_NVRTC}" $<TARGET_FILE:cubind_precompile>
                "${ops_dir}/${kernel_file}" "${PROJECT_SOURCE_DIR}/src" "${root}/${op}/${target}"
        DEPENDS cubind_precompile "${ops_dir}/${kernel_file}" ${headers}
        COMMENT "Compiling ${kernel_file} to ${target}"
        VERBATIM)
      list(APPEND names "${op}/${target}")
    endforeach()
  endforeach()
  cubind_embed(source embedded_images "${root}" ${names})
  set(${result} "${source}" PARENT_SCOPE)
endfunction()
