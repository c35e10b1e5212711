// Right kernels for specs.op. Each fault in faults.py changes a little of one of them, or of how it is launched.

#define GROUP 64
#define TILE 8

float larger(float a, float b) { return a > b || isnan(a) ? a : b; }

float through_half(float value) {
    ushort bits;
    vstore_half(value, 0, (__private half *)&bits);
    return vload_half(0, (__private half *)&bits);
}

float through_tf32(float value) { return as_float(as_uint(value) & 0xffffe000u); }

void add_atomically(volatile __global float *place, float value) {
    volatile __global int *bits = (volatile __global int *)place;
    for (int seen = *bits, old = ~seen; old != seen;) {
        old = seen;
        seen = atomic_cmpxchg(bits, old, as_int(as_float(old) + value));
    }
}

float group_sum(float own, __local float *scratch) {
    const int item = get_local_id(0);
    barrier(CLK_LOCAL_MEM_FENCE);
    scratch[item] = own;
    for (int reach = GROUP / 2; reach > 0; reach /= 2) {
        barrier(CLK_LOCAL_MEM_FENCE);
        if (item < reach) scratch[item] += scratch[item + reach];
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    return scratch[0];
}

__kernel void add(__global const float *a, __global const float *b, __global float *y, long N) {
    const long i = get_global_id(0);
    if (4 * i + 4 <= N) vstore4(vload4(i, a) + vload4(i, b), i, y);
    else for (long k = 4 * i; k < N; k++) y[k] = a[k] + b[k];
}

__kernel void relu(__global const float *x, __global float *y, long M, long N, long row_step, long step) {
    const long i = get_global_id(0);
    if (i < M * N) y[i] = larger(x[i / N * row_step + i % N * step], 0.0f);
}

__kernel void gelu(__global const float *x, __global float *y, long N) {
    const long i = get_global_id(0);
    if (i >= N) return;
    const float v = x[i];
    y[i] = 0.5f * v * (1 + erf(0.70710678f * v));
}

__kernel void silu(__global const float *x, __global float *y, long N) {
    const long i = get_global_id(0);
    if (i >= N) return;
    const float v = x[i];
    y[i] = v / (1 + exp(-v));
}

__kernel void add_bias(__global const float *x, __global const float *bias, __global float *y, long M, long N) {
    const long i = get_global_id(0);
    if (i >= M * N) return;
    const long row = i / N;
    y[i] = x[i] + bias[clamp(i - row * N, 0L, N - 1)];
}

__kernel void quantize(__global const float *x, __global char *y, long N, float scale) {
    const long i = get_global_id(0);
    if (i >= N) return;
    const float steps = rint(x[i] / scale);
    y[i] = isnan(steps) ? 0 : (char)(int)clamp(steps, -128.0f, 127.0f);
}

// A group for each row.
__kernel void softmax(__global const float *x, __global float *y, long N) {
    __local float tops[GROUP], scratch[GROUP];
    const int item = get_local_id(0);
    x += get_group_id(0) * N, y += get_group_id(0) * N;
    float top = -INFINITY, total = 0;
    for (long k = item; k < N; k += GROUP) top = larger(top, x[k]);
    tops[item] = top;
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int other = 0; other < GROUP; other++) top = larger(top, tops[other]);
    for (long start = 0; start < N; start += GROUP) total += exp((start + item < N ? x[start + item] : -INFINITY) - top);
    total = group_sum(total, scratch);
    for (long k = item; k < N; k += GROUP) y[k] = exp(x[k] - top) / total;
}

// A work-item for each row, which finds the maximum and the sum in one pass.
__kernel void softmax_online(__global const float *x, __global float *y, long M, long N) {
    if (get_global_id(0) >= M) return;
    x += get_global_id(0) * N, y += get_global_id(0) * N;
    float top = -INFINITY, total = 0;
    for (long k = 0; k < N; k++) {
        const float higher = larger(top, x[k]);
        if (higher == -INFINITY) continue;
        total = total * exp(top - higher) + exp(x[k] - higher);
        top = higher;
    }
    const float share = 1 / total;
    for (long k = 0; k < N; k++) y[k] = exp(x[k] - top) * share;
}

__kernel void log_softmax(__global const float *x, __global float *y, long M, long N) {
    if (get_global_id(0) >= M) return;
    x += get_global_id(0) * N, y += get_global_id(0) * N;
    float top = -INFINITY, total = 0;
    for (long k = 0; k < N; k++) top = larger(top, x[k]);
    for (long k = 0; k < N; k++) total += exp(x[k] - top);
    for (long k = 0; k < N; k++) y[k] = x[k] - top - log(total);
}

__kernel void layer_norm(__global const float *x, __global const float *weight, __global float *y, long N, float eps) {
    __local float scratch[GROUP];
    const int item = get_local_id(0);
    x += get_group_id(0) * N, y += get_group_id(0) * N;
    float total = 0, squares = 0;
    for (long k = item; k < N; k += GROUP) total += x[k];
    const float centre = group_sum(total, scratch) / N;
    for (long k = item; k < N; k += GROUP) squares += (x[k] - centre) * (x[k] - centre);
    const float variance = group_sum(squares, scratch) / N;
    for (long k = item; k < N; k += GROUP) y[k] = (x[k] - centre) * rsqrt(variance + eps) * weight[k];
}

__kernel void rms_norm(__global const half *x, __global half *y, long N) {
    __local float scratch[GROUP];
    const int item = get_local_id(0);
    x += get_group_id(0) * N, y += get_group_id(0) * N;
    float squares = 0;
    for (long k = item; k < N; k += GROUP) squares += vload_half(k, x) * vload_half(k, x);
    const float factor = rsqrt(group_sum(squares, scratch) / N + 1e-6f);
    for (long k = item; k < N; k += GROUP) vstore_half(vload_half(k, x) * factor, k, y);
}

// y starts at zero.
__kernel void total(__global const float *x, __global float *y, long N) {
    __local float scratch[GROUP];
    const long i = get_global_id(0);
    const float part = group_sum(i < N ? x[i] : 0, scratch);
    if (get_local_id(0) == 0) add_atomically(y, part);
}

__kernel void argmax(__global const float *x, __global long *y, long M, long N) {
    if (get_global_id(0) >= M) return;
    x += get_global_id(0) * N;
    float best = x[0];
    long place = 0;
    for (long k = 0; k < N && !isnan(best); k++)
        if (x[k] > best || isnan(x[k])) best = x[k], place = k;
    y[get_global_id(0)] = place;
}

// A group for each row, which it scans a block at a time.
__kernel void cumsum(__global const float *x, __global float *y, long N) {
    __local float sums[GROUP];
    const int item = get_local_id(0);
    x += get_group_id(0) * N, y += get_group_id(0) * N;
    float carry = 0;
    for (long start = 0; start < N; start += GROUP) {
        sums[item] = start + item < N ? x[start + item] : 0;
        for (int reach = 1; reach < GROUP; reach *= 2) {
            barrier(CLK_LOCAL_MEM_FENCE);
            const float earlier = item >= reach ? sums[item - reach] : 0;
            barrier(CLK_LOCAL_MEM_FENCE);
            sums[item] += earlier;
        }
        barrier(CLK_LOCAL_MEM_FENCE);
        if (start + item < N) y[start + item] = carry + sums[item];
        carry += sums[GROUP - 1];
        barrier(CLK_LOCAL_MEM_FENCE);
    }
}

// A group for each tile of y.
__kernel void matmul(__global const float *a, __global const float *b, __global float *y, long M, long K, long N) {
    __local float left[TILE][TILE], right[TILE][TILE];
    const long r = get_local_id(0) / TILE, c = get_local_id(0) % TILE;
    const long across = (N + TILE - 1) / TILE;
    const long i = get_group_id(0) / across * TILE + r, j = get_group_id(0) % across * TILE + c;
    float sum = 0;
    for (long start = 0; start < K; start += TILE) {
        left[r][c] = i < M && start + c < K ? a[i * K + start + c] : 0;
        right[r][c] = j < N && start + r < K ? b[(start + r) * N + j] : 0;
        barrier(CLK_LOCAL_MEM_FENCE);
        for (int k = 0; k < TILE; k++) sum += left[r][k] * right[k][c];
        barrier(CLK_LOCAL_MEM_FENCE);  // Before the next tiles.
    }
    if (i < M && j < N) y[i * N + j] = sum;
}

// A work-item for each query and head, with a one-pass softmax. y holds its running sums.
__kernel void attention(__global const float *q, __global const float *k, __global const float *v, __global float *y,
                        long L, long H, long D, long S, long G) {
    if (get_global_id(0) >= L * H) return;
    const long l = get_global_id(0) / H, h = get_global_id(0) % H, g = h / (H / G), last = S - L + l;
    q += get_global_id(0) * D, y += get_global_id(0) * D;
    float top = -INFINITY, total = 0;
    for (long d = 0; d < D; d++) y[d] = 0;
    for (long s = 0; s <= last; s++) {
        float score = 0;
        for (long d = 0; d < D; d++) score += q[d] * k[(s * G + g) * D + d];
        score /= sqrt((float)D);
        const float higher = larger(top, score), base = higher == -INFINITY ? 0 : higher;
        const float kept = exp(top - base), weight = exp(score - base);
        for (long d = 0; d < D; d++) y[d] = y[d] * kept + weight * v[(s * G + g) * D + d];
        total = total * kept + weight;
        top = higher;
    }
    for (long d = 0; d < D; d++) y[d] /= total;
}

__kernel void max_pool(__global const float *x, __global float *y, long M, long N) {
    const long i = get_global_id(0);
    if (i >= M * N) return;
    const float before = i % N > 0 ? x[i - 1] : -INFINITY, after = i % N < N - 1 ? x[i + 1] : -INFINITY;
    y[i] = larger(larger(before, x[i]), after);
}

// A group for each id.
__kernel void embedding(__global const char *table, __global const int *ids, __global char *y, long D) {
    const long n = get_group_id(0), start = ids[n] * D;
    for (long d = get_local_id(0); d < D; d += GROUP) y[n * D + d] = table[start + d];
}

// A work-item for each id. y starts at zero.
__kernel void embedding_backward(__global const float *g, __global const int *ids, __global float *y, long N, long D) {
    const long n = get_global_id(0);
    if (n < N) for (long d = 0; d < D; d++) add_atomically(y + ids[n] * D + d, g[n * D + d]);
}
