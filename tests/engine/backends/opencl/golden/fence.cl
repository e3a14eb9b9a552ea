// fence.ptx is what the OpenCL compiler of NVIDIA's driver 535 writes for this file on sm_90.
kernel __attribute__((reqd_work_group_size(128, 1, 1)))
void fence(global float *values) {
    asm volatile("//sm_90a wgmma.fence.sync.aligned;" ::: "memory");
    values[get_local_id(0)] *= 2;
    asm volatile("//sm_90a wgmma.commit_group.sync.aligned;\n"
                 "//sm_90a wgmma.wait_group.sync.aligned 0;" ::: "memory");
}
