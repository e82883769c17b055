/* Unscale + clip + optimizer + weight averages in one pass over memory. cpu.py is the only caller.
 *
 * Each tensor entry is a row of a table, and is cut into chunks of a fixed size. Threads take whole chunks
 * and the chunks' sums are added in order, so results do not depend on the number of threads.
 */
#include "formats.h"

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif
#if defined(__x86_64__) && defined(__GLIBC__) && __GNUC__ >= 12
/* Bytes are vectorised at full width only with the rest of AVX-512, which older compilers cannot ask for. */
#define VECTORISED __attribute__((target_clones("arch=x86-64-v4", "avx2", "default")))
#elif defined(__x86_64__) && defined(__GLIBC__)
#define VECTORISED __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define VECTORISED
#endif

/* These lists mirror table.py. */
enum { WEIGHT, FIRST, SECOND, STEP, REMAINDER, SIZE, DTYPE, GROUP, COPIED, FORMAT, AVERAGES };
enum { LR, BETA1, BETA2, EPS, L2, DECOUPLED, NESTEROV, SETTINGS };
enum { ADAM, SGD };

enum { LANES = 64 }; /* independent sums, which let the compiler vectorise the norm */

/* One tensor's numbers for this step. */
typedef struct {
    float factor, l2, shrink, beta1, gain1, beta2, gain2, correction, eps, rate, nesterov, count;
} Step;

typedef struct {
    double lerp_weight, step;
} Move;

typedef struct {
    int64_t row, start, size;
} Chunk;

typedef struct {
    const int64_t *table; /* [rows, AVERAGES + 2 * averages] */
    const int64_t *grads; /* [rows] addresses; 0 where there is no gradient */
    const Chunk *chunks;
    double *sums; /* [chunk_count] scratch */
    Step *steps;  /* [rows] scratch */
    int64_t rows, averages, chunk_count, algorithm;
} Plan;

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

INLINE void optimise(const Plan *plan, float *w, const float *g, float *m, float *v, float *average,
                     float lerp_weight, int64_t n, Step s) {
    if (plan->algorithm == ADAM)
        adam(w, g, m, v, average, lerp_weight, n, s);
    else if (m && s.beta1)
        sgd(w, g, m, average, lerp_weight, n, s);
    else
        sgd(w, g, 0, average, lerp_weight, n, s);
}

INLINE const int64_t *row_of(const Plan *plan, int64_t index) {
    return plan->table + index * (AVERAGES + 2 * plan->averages);
}

VECTORISED static void update_chunk(const Plan *plan, Chunk chunk, const Move *moves) {
    const int64_t *row = row_of(plan, chunk.row), *averages = row + AVERAGES; /* each with its remainder */
    const int64_t dtype = row[DTYPE], grad = plan->grads[chunk.row], end = chunk.start + chunk.size;
    if (dtype == BYTES) {
        for (int64_t k = 0; k < plan->averages; k++)
            if (averages[2 * k] && moves[k].lerp_weight)
                memcpy((char *)averages[2 * k] + chunk.start, (char *)row[WEIGHT] + chunk.start, chunk.size);
        return;
    }
    const int64_t format = row[FORMAT], size = row[SIZE], remainder = row[REMAINDER];
    const int bytes = format == STATE_INT8 ? 1 : 2; /* of the remainder */
    const Step s = plan->steps[chunk.row];
    /* The first average shares the optimizer's loop if it is in fp32, and the weight is stored unrounded. */
    const int joined = grad && (dtype == FP32 || remainder) && plan->averages && averages[0] && !averages[1] &&
                       !(row[COPIED] & 1) && moves[0].lerp_weight > 0 && moves[0].lerp_weight < 1;
    _Alignas(64) float weight_buffer[BLOCK], buffer[BLOCK], first_buffer[BLOCK], second_buffer[BLOCK];
    for (int64_t at = chunk.start; at < end; at += BLOCK) {
        const int n = end - at < BLOCK ? end - at : BLOCK;
        float *w = remainder ? load_joined(row[WEIGHT], remainder, dtype, bytes, at, n, weight_buffer)
                             : load(row[WEIGHT], dtype, at, n, weight_buffer);
        if (grad) {
            const float *g = load(grad, dtype, at, n, buffer);
            float *m = row[FIRST] ? load_moment(row[FIRST], format, 1, size, at, n, first_buffer) : 0;
            float *v = row[SECOND] ? load_moment(row[SECOND], format, 0, size, at, n, second_buffer) : 0;
            if (joined)
                optimise(plan, w, g, m, v, (float *)averages[0] + at, moves[0].lerp_weight, n, s);
            else
                optimise(plan, w, g, m, v, 0, 0, n, s);
            if (m) store_moment(row[FIRST], format, 1, size, at, n, m, FIRST_NOISE(at, s.count));
            if (v) store_moment(row[SECOND], format, 0, size, at, n, v, SECOND_NOISE(at, s.count));
            if (remainder) {
                store_split(row[WEIGHT], remainder, dtype, bytes, at, n, w, WEIGHT_NOISE(at, s.count));
            } else if (dtype != FP32) {
                store_half(row[WEIGHT], dtype, at, n, w);
                load(row[WEIGHT], dtype, at, n, weight_buffer);
            }
        }
        for (int64_t k = joined; k < plan->averages; k++) {
            const int64_t address = averages[2 * k], rest = averages[2 * k + 1];
            const float lerp_weight = moves[k].lerp_weight;
            if (!address || !moves[k].lerp_weight) continue;
            float *restrict average =
                rest ? load_joined(address, rest, BF16, 1, at, n, buffer) : (float *)address + at;
            if (moves[k].lerp_weight == 1 || row[COPIED] >> k & 1)
                memcpy(average, w, n * sizeof(float));
            else
                for (int i = 0; i < n; i++) average[i] = blend(average[i], w[i], lerp_weight);
            if (rest) store_split(address, rest, BF16, 1, at, n, average, AVERAGE_NOISE(at, moves[k].step));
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
    const double count = s.count = row[STEP] ? ++*(float *)row[STEP] : 0;
    if (plan->algorithm == ADAM) {
        s.rate = group[LR] / (1 - pow(group[BETA1], count));
        s.correction = 1 / sqrt(1 - pow(group[BETA2], count));
    }
    return s;
}

/* Steps the tensors that have a gradient, times `factor`; then moves the averages. */
void raywake_update(const Plan *plan, const double *groups, double factor, const Move *moves, int threads) {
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
        for (int64_t c = 0; c < plan->chunk_count; c++) update_chunk(plan, plan->chunks[c], moves);
#if defined(__x86_64__)
        _mm_setcsr(mode);
#endif
    }
}
