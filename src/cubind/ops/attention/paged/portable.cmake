# One main kernel to a part, so that a card which needs the PTX compiles only what a call runs.
foreach(dim IN ITEMS 64 128 256 576)
  foreach(element IN ITEMS Bf16 Fp16)
    cubind_portable_part(attention/paged_${element}_${dim} SOURCE attention/paged/portable.cuh
                         IMAGES sm_80.cubin sm_80.ptx DEFINES ELEMENT=${element} ELEMENT_BYTES=2 DIM=${dim})
  endforeach()
  cubind_portable_part(attention/paged_E4m3_${dim} SOURCE attention/paged/portable.cuh
                       IMAGES sm_80.cubin sm_89.ptx DEFINES ELEMENT=Fp16 ELEMENT_BYTES=1 DIM=${dim})
endforeach()
# The tuned backend uses these too, in programmatic launches, for which they must wait from sm_90 on.
foreach(kernel IN ITEMS schedule merge_cuts)
  cubind_portable_part(attention/paged_${kernel} SOURCE attention/paged/${kernel}.cuh
                       IMAGES sm_80.cubin sm_90.cubin sm_90.ptx)
endforeach()
