/* Unscale + clip + optimizer + weight averages in one pass over memory. cpu.py is the only caller.
 *
 * Each tensor entry is a row of a table, and is cut into chunks of a fixed size. Threads take whole chunks
 * and the chunks' sums are added in order, so results do not depend on the number of threads.
 */
#include <math.h>
#include <stdint.h>
#include <string.h>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif
#if defined(__x86_64__) && defined(__GLIBC__)
#define VECTORISED __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define VECTORISED
#endif
#define INLINE static inline __attribute__((always_inline))

/* These four lists mirror table.py. */
enum { WEIGHT, FIRST, SECOND, STEP, SIZE, DTYPE, GROUP, COPIED, AVERAGES };
enum { FP32, BF16, FP16, BYTES };
enum { LR, BETA1, BETA2, EPS, L2, DECOUPLED, NESTEROV, SETTINGS };
enum { ADAM, SGD };

enum {
    BLOCK = 1024, /* elements worked on together; they stay in the L1 cache from one loop to the next */
    LANES = 64,   /* independent sums, which let the compiler vectorise the norm */
};

/* One tensor's numbers for this step. */
typedef struct {
    float factor, l2, shrink, beta1, gain1, beta2, gain2, correction, eps, rate, nesterov;
} Step;

typedef struct {
    int64_t row, start, size;
} Chunk;

typedef struct {
    const int64_t *table; /* [rows, AVERAGES + averages] */
    const int64_t *grads; /* [rows] addresses; 0 where there is no gradient */
    const Chunk *chunks;
    double *sums; /* [chunk_count] scratch */
    Step *steps;  /* [rows] scratch */
    int64_t rows, averages, chunk_count, algorithm;
} Plan;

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

/* Elements [at, at + n) of a tensor as fp32: the tensor's own memory if it is fp32, else `buffer`. */
INLINE float *load(int64_t address, int64_t dtype, int64_t at, int64_t n, float *restrict buffer) {
    if (dtype == FP32) return (float *)address + at;
    const uint16_t *restrict source = (const uint16_t *)address + at;
    if (dtype == BF16)
        for (int64_t i = 0; i < n; i++) buffer[i] = as_float((uint32_t)source[i] << 16);
    else
        for (int64_t i = 0; i < n; i++) buffer[i] = from_fp16(source[i]);
    return buffer;
}

INLINE void store_half(int64_t address, int64_t dtype, int64_t at, int64_t n, const float *restrict values) {
    uint16_t *restrict target = (uint16_t *)address + at;
    if (dtype == BF16)
        for (int64_t i = 0; i < n; i++) target[i] = to_bf16(values[i]);
    else
        for (int64_t i = 0; i < n; i++) target[i] = to_fp16(values[i]);
}

/* average + lerp_weight * (weight - average), measured from the nearer end so that a lerp weight of 1
 * is an exact copy. Where either is not finite, as in a mask, the average takes the weight. */
INLINE float blend(float average, float weight, float lerp_weight) {
    float gap = weight - average;
    float moved = (lerp_weight < 0.5f ? average : weight) +
                  (lerp_weight < 0.5f ? lerp_weight : lerp_weight - 1.0f) * gap;
    return fabsf(gap) < INFINITY ? moved : weight;
}

/* In both optimizers `average` may be null. Otherwise it is updated in the same loop, which keeps all
 * the streams from memory in flight together. */
INLINE void adam(float *restrict w, const float *restrict g, float *restrict m, float *restrict v,
                 float *restrict average, float lerp_weight, int64_t n, Step s) {
    for (int64_t i = 0; i < n; i++) {
        float grad = g[i] * s.factor + s.l2 * w[i];
        float first = m[i] + s.gain1 * (grad - m[i]);
        float second = v[i] * s.beta2 + s.gain2 * grad * grad;
        float weight = w[i] * s.shrink - s.rate * first / (sqrtf(second) * s.correction + s.eps);
        m[i] = first, v[i] = second, w[i] = weight;
        if (average) average[i] = blend(average[i], weight, lerp_weight);
    }
}

INLINE void sgd(float *restrict w, const float *restrict g, float *restrict m, float *restrict average,
                float lerp_weight, int64_t n, Step s) {
    for (int64_t i = 0; i < n; i++) {
        float grad = g[i] * s.factor + s.l2 * w[i];
        if (m) {
            float momentum = m[i] = m[i] * s.beta1 + grad;
            grad = s.nesterov ? grad + s.beta1 * momentum : momentum;
        }
        float weight = w[i] = w[i] - s.rate * grad;
        if (average) average[i] = blend(average[i], weight, lerp_weight);
    }
}

INLINE void optimise(const Plan *plan, const int64_t *row, int64_t at, float *w, const float *g,
                     float *average, float lerp_weight, int64_t n, Step s) {
    if (plan->algorithm == ADAM)
        adam(w, g, (float *)row[FIRST] + at, (float *)row[SECOND] + at, average, lerp_weight, n, s);
    else if (row[FIRST] && s.beta1)
        sgd(w, g, (float *)row[FIRST] + at, average, lerp_weight, n, s);
    else
        sgd(w, g, 0, average, lerp_weight, n, s);
}

INLINE const int64_t *row_of(const Plan *plan, int64_t index) {
    return plan->table + index * (AVERAGES + plan->averages);
}

VECTORISED static void update_chunk(const Plan *plan, Chunk chunk, const double *lerp_weights) {
    const int64_t *row = row_of(plan, chunk.row), *averages = row + AVERAGES;
    const int64_t dtype = row[DTYPE], grad = plan->grads[chunk.row], end = chunk.start + chunk.size;
    if (dtype == BYTES) {
        for (int64_t k = 0; k < plan->averages; k++)
            if (averages[k] && lerp_weights[k])
                memcpy((char *)averages[k] + chunk.start, (char *)row[WEIGHT] + chunk.start, chunk.size);
        return;
    }
    /* The average of a 16-bit weight is of its rounded value, so it cannot share the optimizer's loop. */
    const int joined = grad && dtype == FP32 && plan->averages && averages[0] && !(row[COPIED] & 1) &&
                       lerp_weights[0] > 0 && lerp_weights[0] < 1;
    float weight_buffer[BLOCK], grad_buffer[BLOCK];
    for (int64_t at = chunk.start; at < end; at += BLOCK) {
        const int64_t n = end - at < BLOCK ? end - at : BLOCK;
        float *w = load(row[WEIGHT], dtype, at, n, weight_buffer);
        if (grad) {
            const float *g = load(grad, dtype, at, n, grad_buffer);
            if (joined)
                optimise(plan, row, at, w, g, (float *)averages[0] + at, lerp_weights[0], n,
                         plan->steps[chunk.row]);
            else
                optimise(plan, row, at, w, g, 0, 0, n, plan->steps[chunk.row]);
            if (dtype != FP32) {
                store_half(row[WEIGHT], dtype, at, n, w);
                load(row[WEIGHT], dtype, at, n, weight_buffer);
            }
        }
        for (int64_t k = joined; k < plan->averages; k++) {
            if (!averages[k] || !lerp_weights[k]) continue;
            float *restrict average = (float *)averages[k] + at;
            const float lerp_weight = lerp_weights[k];
            if (lerp_weights[k] == 1 || row[COPIED] >> k & 1)
                memcpy(average, w, n * sizeof(float));
            else
                for (int64_t i = 0; i < n; i++) average[i] = blend(average[i], w[i], lerp_weight);
        }
    }
}

VECTORISED static double chunk_squares(const Plan *plan, Chunk chunk, float factor) {
    const int64_t dtype = row_of(plan, chunk.row)[DTYPE], end = chunk.start + chunk.size;
    float lanes[LANES] = {0}, buffer[BLOCK];
    for (int64_t at = chunk.start; at < end; at += BLOCK) {
        const int64_t n = end - at < BLOCK ? end - at : BLOCK, whole = n / LANES * LANES;
        const float *g = load(plan->grads[chunk.row], dtype, at, n, buffer);
        for (int64_t i = 0; i < whole; i += LANES)
            for (int j = 0; j < LANES; j++) lanes[j] += (g[i + j] * factor) * (g[i + j] * factor);
        for (int64_t i = whole; i < n; i++) lanes[i - whole] += (g[i] * factor) * (g[i] * factor);
    }
    double sum = 0;
    for (int j = 0; j < LANES; j++) sum += lanes[j];
    return sum;
}

/* The sum of (factor * gradient)^2 over all tensors. */
double raywake_sum_squares(const Plan *plan, double factor, int threads) {
#pragma omp parallel for schedule(dynamic, 8) num_threads(threads)
    for (int64_t c = 0; c < plan->chunk_count; c++)
        plan->sums[c] = plan->grads[plan->chunks[c].row] ? chunk_squares(plan, plan->chunks[c], factor) : 0;
    double sum = 0;
    for (int64_t c = 0; c < plan->chunk_count; c++) sum += plan->sums[c];
    return sum;
}

/* Counts this step in the tensor's own counter, and works out its coefficients in double precision. */
static Step begin_step(const Plan *plan, const int64_t *row, const double *group, double factor) {
    Step s = {.factor = factor, .l2 = group[L2], .shrink = 1 - group[LR] * group[DECOUPLED],
              .beta1 = group[BETA1], .gain1 = 1 - group[BETA1], .beta2 = group[BETA2],
              .gain2 = 1 - group[BETA2], .eps = group[EPS], .rate = group[LR], .nesterov = group[NESTEROV]};
    if (plan->algorithm == ADAM) {
        double count = ++*(float *)row[STEP];
        s.rate = group[LR] / (1 - pow(group[BETA1], count));
        s.correction = 1 / sqrt(1 - pow(group[BETA2], count));
    }
    return s;
}

/* Steps the tensors that have a gradient, times `factor`; then moves average k by `lerp_weights[k]`. */
void raywake_update(const Plan *plan, const double *groups, double factor, const double *lerp_weights,
                    int threads) {
    for (int64_t r = 0; r < plan->rows; r++) {
        const int64_t *row = row_of(plan, r);
        if (plan->grads[r]) plan->steps[r] = begin_step(plan, row, groups + row[GROUP] * SETTINGS, factor);
    }
#pragma omp parallel num_threads(threads)
    {
#if defined(__x86_64__)
        /* The moments of unused embeddings decay into denormals, which are slow. The mode is per thread. */
        const unsigned mode = _mm_getcsr();
        _mm_setcsr(mode | _MM_FLUSH_ZERO_ON);
#endif
#pragma omp for schedule(dynamic, 8) nowait
        for (int64_t c = 0; c < plan->chunk_count; c++) update_chunk(plan, plan->chunks[c], lerp_weights);
#if defined(__x86_64__)
        _mm_setcsr(mode);
#endif
    }
}
