# From sm_90 on it is launched programmatically, and must wait.
cubind_portable_part(attention/write_pages SOURCE attention/write_pages/kernel.cuh
                     IMAGES sm_80.cubin sm_90.cubin sm_90.ptx)
