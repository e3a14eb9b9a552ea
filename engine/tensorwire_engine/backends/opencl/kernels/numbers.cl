// Conversions between the stored types and `real`, and the operations that OpenCL C lacks or defines otherwise.

// A fused multiply-add would move a formula's kinks and ties away from where the CPU engine has them.
#pragma OPENCL FP_CONTRACT OFF

#define INLINE static inline __attribute__((always_inline))
#if PLAIN
#define UNROLLED _Pragma("unroll 1")
#define INLINE_LOOP static __attribute__((noinline))
#else
#define UNROLLED _Pragma("unroll")
#define INLINE_LOOP INLINE
#endif

#if IS_DOUBLE
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
typedef double real, f64;
#define REAL_CONSTANT(bits) as_double((ulong)bits)
#undef mad  // which may be far less accurate
#define mad fma
INLINE real widen_f64(f64 stored) { return stored; }
INLINE f64 narrow_f64(real x) { return x; }
#else
typedef float real;
#define REAL_CONSTANT(bits) as_float(bits)
#endif

typedef float f32;
typedef ushort f16, bf16;
typedef uchar f8_e4m3, f8_e5m2, u8, truth;
typedef long s64;
typedef int s32;
typedef char s8;

INLINE float widen_f32(f32 stored) { return stored; }
INLINE float widen_bf16(bf16 stored) { return as_float((uint)stored << 16); }
INLINE float widen_f16(f16 stored) { return vload_half(0, (private const half *)&stored); }
INLINE float widen_f8_e5m2(f8_e5m2 stored) { return widen_f16(stored << 8); }
INLINE float widen_f8_e4m3(f8_e4m3 stored) {
    return (stored & 0x7F) == 0x7F ? NAN : widen_f16((stored & 0x80) << 8 | (stored & 0x7F) << 7) * 256;
}

// Drops the lowest bits, rounding to nearest, ties to even.
INLINE uint rounded_bits(uint bits, int dropped) {
    return (bits + (1u << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped;
}

INLINE uchar narrow_f8(float x, int mantissa_bits, int bias, uint overflow) {
    uint magnitude = as_uint(fabs(x));
    uint normal = rounded_bits(magnitude, 23 - mantissa_bits) - ((127 - bias) << mantissa_bits);
    uint subnormal = convert_uint_sat(rint(fabs(x) * (1 << (bias - 1 + mantissa_bits))));
    uint code = magnitude >> 23 > 127 - bias ? normal : subnormal;
    return (as_uint(x) >> 24 & 0x80) | (isnan(x) ? 0x7F : min(code, overflow));
}

INLINE f32 narrow_f32(float x) { return x; }
INLINE f8_e4m3 narrow_f8_e4m3(float x) { return narrow_f8(x, 3, 7, 0x7F); }
INLINE f8_e5m2 narrow_f8_e5m2(float x) { return narrow_f8(x, 2, 15, 0x7C); }
INLINE f16 narrow_f16(float x) {
    f16 stored;
    vstore_half_rte(x, 0, (private half *)&stored);
    return stored;
}

#define INTEGER(NAME, TYPE)                                                                    \
    INLINE NAME narrow_##NAME(real x) { return isnan(x) ? 0 : convert_##TYPE##_sat(rint(x)); } \
    INLINE NAME saturate_##NAME(long x) { return convert_##TYPE##_sat(x); }
INTEGER(s64, long)
INTEGER(s32, int)
INTEGER(u8, uchar)
#if NVIDIA_SM
INTEGER(s8, char)
// The conversion instruction has an eighth of an addition's throughput. This puts the byte in the mantissa of 2^23.
INLINE real widen_u8(u8 stored) { return as_float(0x4B000000u | stored) - 0x1p23f; }
INLINE real widen_s8(s8 stored) { return as_float(0x4B000080u ^ as_uchar(stored)) - (0x1p23f + 128); }
#else
#define widen_u8(stored) (stored)
// The plain conversions between char and float crash Mesa's compiler.
INLINE real widen_s8(s8 stored) { return (real)(as_uchar(stored) ^ 128) - 128; }
INLINE s8 narrow_s8(real x) { return isnan(x) ? 0 : (int)rint(clamp(x, (real)-128, (real)127)); }
INLINE s8 saturate_s8(long x) { return convert_char_sat(x); }
#endif

// In maximum and minimum NaN wins, which it does not in fmax and fmin. At two bytes an element, these few instructions
// decide whether a kernel keeps up with memory: they take no branch, and are the hardware's own where it has them.
#if NVIDIA_SM >= 80 && !IS_DOUBLE
INLINE float maximum(float a, float b) { asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b)); return a; }
INLINE float minimum(float a, float b) { asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b)); return a; }
INLINE float approximate_div(float a, float b) { asm("rcp.approx.f32 %0, %0;" : "+f"(b)); return a * b; }
INLINE float approximate_sqrt(float x) { asm("sqrt.approx.f32 %0, %0;" : "+f"(x)); return x; }
INLINE float small_floor(float x) { asm("add.rm.f32 %0, %0, 0f4B000000;" : "+f"(x)); return x - 0x1p23f; }
INLINE bf16 narrow_bf16(float x) {
    bf16 stored;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(stored) : "f"(x));
    return stored;
}

// GELU's, in half the instructions of the built-in one: a least-squares fit to erfc(a) exp(a^2) / t, within 10 ulps.
INLINE float fitted_erfc(float x) {
    const float terms[] = {0.0615311675f, -0.287268132f, 0.43221873f, -0.229150385f, 0.273505151f,
                           0.121613845f, 0.205281883f, 0.210654572f, 0.211613163f};
    float a = minimum(fabs(x), 11), t = mad(a, 0.375f, 1), fit = terms[0], square = a * a, fall = exp(-square);
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(t));
    _Pragma("unroll") for (int i = 1; i < 9; i++) fit = fma(fit, t, terms[i]);
    float tail = fit * t * fma(fall, fma(-a, a, square), fall);
    return x < 0 ? 2 - tail : tail;
}
#undef erfc
#define erfc fitted_erfc
#else
INLINE real maximum(real a, real b) { return (a > b) | (a != a) ? a : b; }
INLINE real minimum(real a, real b) { return (a < b) | (a != a) ? a : b; }
INLINE real approximate_div(real a, real b) { return a / b; }
INLINE real approximate_sqrt(real x) { return sqrt(x); }
INLINE real small_floor(real x) { return floor(x); }
INLINE bf16 narrow_bf16(float x) { return select(rounded_bits(as_uint(x), 16), 0x7FC0u, x != x); }
#endif

// Python's // and %. The two divisors on which a whole division can trap, 0 and -1, never reach one.
INLINE long harmless_divisor(long b) { return (ulong)b + 1 <= 1 ? 1 : b; }
INLINE long remainder_s64(long a, long b) {
    long rest = a % harmless_divisor(b);
    return rest != 0 && (rest ^ b) < 0 ? rest + b : rest;
}
INLINE long floor_div_s64(long a, long b) {
    long divisor = harmless_divisor(b), truncated = a / divisor;
    return divisor != b ? (long)((ulong)a * (ulong)b) : truncated - (truncated * b != a && (a ^ b) < 0);
}
INLINE real remainder_real(real a, real b) {
    real rest = fmod(a, b);
    return rest == 0 ? copysign((real)0, b) : (rest < 0) != (b < 0) ? rest + b : rest;
}
INLINE real floor_div_real(real a, real b) {
    real rest = fmod(a, b), nearly = (a - rest) / b - (rest != 0 && (rest < 0) != (b < 0)), whole = floor(nearly);
    return b == 0 ? a / b : nearly == 0 ? copysign((real)0, a / b) : whole + (nearly - whole > 0.5f);
}

// By squaring. A negative power is 0, unless the base is 1 or -1.
INLINE long pow_s64(long base, long exponent) {
    ulong result = exponent >= 0 || abs(base) == 1, square = base;
    for (ulong bits = exponent < 0 ? exponent & 1 : exponent; bits; bits >>= 1, square *= square)
        result *= bits & 1 ? square : 1;
    return result;
}

// The words of Philox4x32-10 that dropout draws for four elements from `base`, a multiple of 4. Offset 0 is oneDNN's
// older scheme, in which the four share one word.
INLINE uint4 philox4(ulong base, ulong seed, ulong offset) {
    uint low = base, k0 = seed, k1 = offset ? seed >> 32 : seed;
    uint c0 = offset ? offset : low, c1 = offset ? offset >> 32 : low + 1, c2 = low, c3 = offset ? base >> 32 : low + 3;
    UNROLLED for (int turn = 0; turn < 10; turn++) {
        ulong p = (ulong)c0 * 0xD2511F53u, q = (ulong)c2 * 0xCD9E8D57u;
        c0 = (uint)(q >> 32) ^ c1 ^ k0, c1 = q;
        c2 = (uint)(p >> 32) ^ c3 ^ k1, c3 = p;
        k0 += 0x9E3779B9u, k1 += 0xBB67AE85u;
    }
    return (uint4)(offset ? c0 : c2, offset ? c1 : c2, c2, offset ? c3 : c2);
}

INLINE long philox_word(ulong base, uint word, ulong seed, ulong offset) {
    uint4 words = philox4(base, seed, offset);
    // Not a chain of comparisons: LLVM makes that a switch on two bits, which Oclgrind misreads.
    return word & 2 ? (word & 1 ? words.w : words.z) : (word & 1 ? words.y : words.x);
}

INLINE long philox(ulong index, ulong seed, ulong offset) { return philox_word(index & ~3UL, index & 3, seed, offset); }
