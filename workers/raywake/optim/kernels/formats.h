/* Loads and stores a block of a tensor as fp32. formats.py describes the formats, and does the same in torch.
 *
 * Each function works on the elements [at, at + n), where `at` is a multiple of GROUP_SIZE.
 */
#include <math.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))

enum { FP32, BF16, FP16, BYTES }; /* the types of weights */
enum { STATE_FP32, STATE_BF16, STATE_INT8 };
enum {
    BLOCK = 1024, /* elements worked on together; they stay in the L1 cache from one loop to the next */
    GROUP_SIZE = 32,
};

INLINE float as_float(uint32_t bits) { float x; memcpy(&x, &bits, 4); return x; }
INLINE uint32_t as_bits(float x) { uint32_t bits; memcpy(&bits, &x, 4); return bits; }

INLINE float from_fp16(uint32_t half) {
    uint32_t rest = (half & 0x7fff) << 13, exponent = half & 0x7c00;
    uint32_t normal = rest + (exponent == 0x7c00 ? 224u << 23 : 112u << 23);
    uint32_t tiny = as_bits(as_float(rest + (113u << 23)) - 0x1p-14f);
    return as_float((exponent ? normal : tiny) | (half & 0x8000) << 16);
}

/* Both narrowings round to nearest, ties to even. */
INLINE uint32_t to_fp16(float x) {
    uint32_t bits = as_bits(x), rest = bits & 0x7fffffff;
    uint32_t normal = (rest - (112u << 23) + 0xfff + (rest >> 13 & 1)) >> 13;
    uint32_t tiny = as_bits(as_float(rest) + 0.5f) - as_bits(0.5f);
    uint32_t huge = rest > 0x7f800000 ? 0x7e00 : 0x7c00;
    return (rest >= 143u << 23 ? huge : rest < 113u << 23 ? tiny : normal) | (bits >> 16 & 0x8000);
}

INLINE uint32_t to_bf16(float x) {
    uint32_t bits = as_bits(x);
    return x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

/* Asks for the block after this one. Each loop here reads one or two tensors and then turns to others, so the
 * processor's own prefetching would leave the memory idle during the arithmetic. */
INLINE void prefetch_next(const void *block, int item_size) {
    for (int byte = 0; byte < BLOCK * item_size; byte += 64)
        __builtin_prefetch((const char *)block + BLOCK * item_size + byte, 0, 2);
}

/* Elements [at, at + n) of a tensor as fp32: the tensor's own memory if it is fp32, else `buffer`. */
INLINE float *load(int64_t address, int64_t dtype, int64_t at, int64_t n, float *restrict buffer) {
    if (dtype == FP32) return (float *)address + at;
    const uint16_t *restrict source = (const uint16_t *)address + at;
    if (dtype == BF16)
        for (int64_t i = 0; i < n; i++) buffer[i] = as_float((uint32_t)source[i] << 16);
    else
        for (int64_t i = 0; i < n; i++) buffer[i] = from_fp16(source[i]);
    prefetch_next(source, 2);
    return buffer;
}

INLINE void store_half(int64_t address, int64_t dtype, int64_t at, int64_t n, const float *restrict values) {
    uint16_t *restrict target = (uint16_t *)address + at;
    if (dtype == BF16)
        for (int64_t i = 0; i < n; i++) target[i] = to_bf16(values[i]);
    else
        for (int64_t i = 0; i < n; i++) target[i] = to_fp16(values[i]);
}

/* The noise of element i of a block is the top bits of first + i * stride. */
typedef struct {
    uint32_t first, stride;
} Noise;

INLINE Noise noise_of(uint32_t per_place, uint32_t per_step, int64_t at, uint32_t step) {
    return (Noise){(uint32_t)at * per_place + step * per_step, per_place};
}
#define WEIGHT_NOISE(at, step) noise_of(0x510E527F, 0x9E3779B9, at, step)
#define AVERAGE_NOISE(at, step) noise_of(0x9B05688D, 0x9E3779B9, at, step)
#define FIRST_NOISE(at, step) noise_of(0x1F83D9AB, 0xBB67AE85, at, step)
#define SECOND_NOISE(at, step) noise_of(0x5BE0CD19, 0x6A09E667, at, step)

/* The bits without the sign. Every NaN becomes one to which noise can be added. */
INLINE uint32_t magnitude(float x) {
    uint32_t bits = as_bits(x) & 0x7fffffff;
    return bits < 0x7fc00000 ? bits : 0x7fc00000;
}

/* The remainder of a zero or an infinity is left over from another weight, which was replaced from outside. */
INLINE float join_bf16(uint32_t high, int32_t low) {
    return as_float((high << 16) + ((high & 0x7fff) - 1 < 0x7f7f ? low : 0));
}

/* The exponent's bits of what 1 stands for, in a remainder of so many bytes under this fp16 value. */
INLINE uint32_t fp16_unit(float weight, int bytes) {
    uint32_t exponent = as_bits(weight) >> 23 & 0xff;
    return ((exponent < 113 ? 113 : exponent > 142 ? 142 : exponent) - (9 + 8 * bytes)) << 23;
}

INLINE float *load_joined(int64_t address, int64_t remainder, int64_t dtype, int bytes, int64_t at, int n,
                          float *restrict buffer) {
    const uint16_t *restrict high = (const uint16_t *)address + at;
    const int8_t *restrict narrow = (const int8_t *)remainder + at;
    const int16_t *restrict wide = (const int16_t *)remainder + at;
    if (dtype == BF16 && bytes == 1)
        for (int i = 0; i < n; i++) buffer[i] = join_bf16(high[i], narrow[i] * 256);
    else if (dtype == BF16)
        for (int i = 0; i < n; i++) buffer[i] = join_bf16(high[i], wide[i]);
    else {
        load(address, FP16, at, n, buffer);
        if (bytes == 1)
            for (int i = 0; i < n; i++) buffer[i] += narrow[i] * as_float(fp16_unit(buffer[i], 1));
        else
            for (int i = 0; i < n; i++) buffer[i] += wide[i] * as_float(fp16_unit(buffer[i], 2));
    }
    if (dtype == BF16) prefetch_next(high, 2);
    prefetch_next((const char *)remainder + at * bytes, bytes);
    return buffer;
}

/* How many units `value` is above the fp16 value `half`, rounded down after `share` of one is added. */
INLINE int32_t fp16_remainder(float value, uint32_t half, int bytes, float share) {
    float rounded = from_fp16(half);
    float parts = (value - rounded) * as_float((254u << 23) - fp16_unit(rounded, bytes));
    return (int32_t)floorf((fabsf(parts) < INFINITY ? parts : 0) + share);
}

INLINE void store_split(int64_t address, int64_t remainder, int64_t dtype, int bytes, int64_t at, int n,
                        const float *restrict values, Noise noise) {
    uint16_t *restrict high = (uint16_t *)address + at;
    int8_t *restrict narrow = (int8_t *)remainder + at;
    int16_t *restrict wide = (int16_t *)remainder + at;
    uint32_t bits = noise.first;
    if (dtype == BF16 && bytes == 1)
        for (int i = 0; i < n; i++, bits += noise.stride) {
            uint32_t kept = (magnitude(values[i]) + (bits >> 24)) | (as_bits(values[i]) & 0x80000000);
            high[i] = (kept + 0x8000) >> 16, narrow[i] = kept >> 8;
        }
    else if (dtype == BF16)
        for (int i = 0; i < n; i++) {
            uint32_t kept = magnitude(values[i]) | (as_bits(values[i]) & 0x80000000);
            high[i] = (kept + 0x8000) >> 16, wide[i] = kept;
        }
    else if (bytes == 1)
        for (int i = 0; i < n; i++, bits += noise.stride) {
            uint32_t half = high[i] = to_fp16(values[i]);
            narrow[i] = fp16_remainder(values[i], half, 1, (int32_t)(bits >> 24) * 0x1p-8f);
        }
    else
        for (int i = 0; i < n; i++) {
            uint32_t half = high[i] = to_fp16(values[i]);
            wide[i] = fp16_remainder(values[i], half, 2, 0.5f);
        }
}

INLINE int64_t in_whole_groups(int64_t size) { return (size + GROUP_SIZE - 1) / GROUP_SIZE * GROUP_SIZE; }

/* What is added to a packed code, in a group with this exponent, to give the top 11 bits of a magnitude. */
INLINE int32_t base_of(int32_t exponent, int is_signed) { return 8 * (exponent + 1) - (is_signed ? 128 : 256); }

INLINE void fill_group(int16_t *target, int16_t value) {
    for (int i = 0; i < GROUP_SIZE; i++) target[i] = value;
}

/* A moment of a tensor of `size` elements: its own memory if it is fp32, else `buffer`. */
INLINE float *load_moment(int64_t address, int64_t format, int is_signed, int64_t size, int64_t at, int n,
                          float *restrict buffer) {
    if (format != STATE_INT8) return load(address, format == STATE_BF16 ? BF16 : FP32, at, n, buffer);
    const uint8_t *restrict codes = (const uint8_t *)address + at;
    const uint8_t *restrict exponents = (const uint8_t *)address + in_whole_groups(size) + at / GROUP_SIZE;
    const int64_t padded = in_whole_groups(n);
    _Alignas(64) int16_t bases[BLOCK];
    for (int64_t group = 0; group < padded / GROUP_SIZE; group++)
        fill_group(bases + group * GROUP_SIZE, base_of(exponents[group], is_signed));
    for (int64_t i = 0; i < padded; i++) { /* in 16 bits, of which a vector holds twice as many */
        uint16_t code = codes[i], steps = is_signed ? code & 0x7f : code, top = (steps + bases[i]) << 4;
        uint16_t half = (steps ? top : 0) | (is_signed ? code >> 7 << 15 : 0);
        buffer[i] = as_float((uint32_t)half << 16);
    }
    prefetch_next(codes, 1);
    return buffer;
}

/* `values` comes from `load_moment`, so past n it has zeros up to the end of the group. */
INLINE void store_moment(int64_t address, int64_t format, int is_signed, int64_t size, int64_t at, int n,
                         const float *restrict values, Noise noise) {
    uint32_t bits = noise.first;
    if (format == STATE_BF16) {
        uint16_t *restrict target = (uint16_t *)address + at;
        for (int i = 0; i < n; i++, bits += noise.stride)
            target[i] = ((magnitude(values[i]) + (bits >> 16)) | (as_bits(values[i]) & 0x80000000)) >> 16;
    }
    if (format != STATE_INT8) return;
    uint8_t *restrict codes = (uint8_t *)address + at;
    uint8_t *restrict exponents = (uint8_t *)address + in_whole_groups(size) + at / GROUP_SIZE;
    const int64_t padded = in_whole_groups(n);
    _Alignas(64) uint16_t halves[BLOCK]; /* as bf16, of which the last four bits will be dropped */
    _Alignas(64) int16_t bases[BLOCK];
    for (int64_t i = 0; i < padded; i++, bits += noise.stride)
        halves[i] = ((magnitude(values[i]) + (bits >> 12)) | (is_signed ? as_bits(values[i]) & 0x80000000 : 0)) >> 16;
    for (int64_t group = 0; group < padded / GROUP_SIZE; group++) {
        const uint16_t *own = halves + group * GROUP_SIZE;
        int16_t largest = 0;
#pragma GCC unroll 1
        for (int i = 0; i < GROUP_SIZE; i++) {
            int16_t size = own[i] & 0x7fff;
            largest = size > largest ? size : largest;
        }
        exponents[group] = largest >> 7;
        fill_group(bases + group * GROUP_SIZE, base_of(largest >> 7, is_signed));
    }
    for (int64_t i = 0; i < padded; i++) {
        int16_t top = (halves[i] & 0x7fff) >> 4, steps = top - bases[i];
        int16_t code = steps <= 0 ? !is_signed : is_signed ? steps | halves[i] >> 15 << 7 : steps;
        codes[i] = top ? code : 0;
    }
}
