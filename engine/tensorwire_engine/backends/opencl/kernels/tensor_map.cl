// Writes a tensor map for Hopper's copy engine (TMA), so that no CUDA library is needed. `map` starts as 128 zeros.
//
// It describes a matrix of bytes at the map's own address, with two further axes whose strides are 16 and 2^34 bytes.
// Their coordinates add the distance to the real matrix, modulo 2^64, so one map serves every buffer and every matrix
// of a batch. The base cannot be 0: a box that lies wholly outside the matrix faults unless the base is mapped.

#define SET(field, bits, value) "//sm_90a tensormap.replace.tile." field ".global.b1024." bits " [%0], " value ";\n"
#define AXIS(axis, size, box)                                                     \
    SET("global_dim", "b32", axis ", " size) SET("box_dim", "b32", axis ", " box) \
    SET("element_stride", "b32", axis ", 1")

typedef struct { uint row_bytes, rows, box_rows; ulong pitch; } Matrix;

kernel __attribute__((reqd_work_group_size(1, 1, 1)))
void tensor_map(global uchar *map, const Matrix matrix) {
    asm volatile(SET("global_address", "b64", "%0") SET("rank", "b32", "3") SET("elemtype", "b32", "0")
                 AXIS("0", "%1", "128") AXIS("1", "%2", "%3") AXIS("2", "0x40000000", "1") AXIS("3", "0x40000000", "1")
                 SET("global_stride", "b64", "0, %4") SET("global_stride", "b64", "1, %5")
                 SET("global_stride", "b64", "2, %6")
                 SET("interleave_layout", "b32", "0") SET("swizzle_mode", "b32", "3") SET("fill_mode", "b32", "0")
                 "//sm_90a fence.proxy.tensormap::generic.release.gpu;"
                 :: "l"(map), "r"(matrix.row_bytes), "r"(matrix.rows), "r"(matrix.box_rows), "l"(matrix.pitch),
                    "l"(16UL), "l"(1UL << 34) : "memory");
}
