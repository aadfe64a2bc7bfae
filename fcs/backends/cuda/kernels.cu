// The primitives that stock array operations would run a chain at a time, or through a dense copy.
// Every sum is taken in an order that the rows alone decide, so chains never affect each other.
// cuda.py defines THREADS, PANEL, RUN and the constants that Numba's kernels share with these.

typedef long long i64;
typedef unsigned long long u64;
#define KERNEL extern "C" __global__ void

// ---- Designs: see Source and COLUMN.

struct Column {
    i64 slot, place, level;
    double centre, factor;
};

#define SOURCE                                                                                   \
    const double *__restrict__ values, i64 stride, const i64 *__restrict__ picks, i64 n_rows,    \
        const Column *__restrict__ columns, i64 width, const double *__restrict__ cells,         \
        i64 n_cells, const i64 *__restrict__ members

// Without a branch, a thread's loads wait for memory together and not in turn.
__device__ inline double filled(double value, const double *__restrict__ own) {
    bool is_hole = value != value;
    double cell = own[__double_as_longlong(value) & (is_hole * 0xFFFFFFFFFFFFLL)];
    return is_hole ? cell : value;
}

__device__ inline double entry(const Column &column, double value) {
    double dummy = value == column.level, number = (value - column.centre) * column.factor;
    return column.level ? dummy : number;
}

__device__ inline double warp_sum(double value) {
    for (int step = 16; step > 0; step >>= 1) value += __shfl_down_sync(0xFFFFFFFF, value, step);
    return value;
}

// Blocks are (sets of four chains, rows), so that the chains of some rows meet in the cache.
KERNEL scores(SOURCE, i64 n_chains, i64 n_sets, const double *__restrict__ coefficients,
              double *out, i64 out_stride) {
    i64 i = (i64)blockIdx.y * THREADS + threadIdx.x, set = blockIdx.x % n_sets;
    if (i >= n_rows) return;
    i64 first = blockIdx.x / n_sets * 4, row = picks[i];
    const double *own[4], *beta[4];
    double sums[4];
    for (int r = 0; r < 4; r++) {
        i64 k = min(first + r, n_chains - 1);
        own[r] = cells + members[k] * n_cells;
        beta[r] = coefficients + (k * n_sets + set) * width;
        sums[r] = beta[r][0];
    }
    for (int from = 1; from < width; from += 4) {
        double x[4][4];
#pragma unroll
        for (int c = 0; c < 4; c++) {
            double value = values[columns[min(from + c, (int)width - 1) - 1].slot * stride + row];
            for (int r = 0; r < 4; r++) x[c][r] = filled(value, own[r]);
        }
#pragma unroll
        for (int c = 0; c < 4; c++) {
            int j = min(from + c, (int)width - 1);
            for (int r = 0; r < 4; r++) {
                double next = fma(entry(columns[j - 1], x[c][r]), beta[r][j], sums[r]);
                sums[r] = from + c < width ? next : sums[r];
            }
        }
    }
    for (int r = 0; r < 4; r++)
        if (first + r < n_chains) out[((first + r) * n_sets + set) * out_stride + i] = sums[r];
}

// Blocks are (chains and sets, spans of rows), and each warp takes a column at a time.
KERNEL project(SOURCE, i64 n_sets, i64 span, const double *__restrict__ vectors, double *parts) {
    const double *own = cells + members[blockIdx.x / n_sets] * n_cells;
    const double *vector = vectors + blockIdx.x * n_rows;
    i64 start = blockIdx.y * span + threadIdx.x % 32, stop = min((blockIdx.y + 1) * span, n_rows);
    for (int first = 0; first < width; first += THREADS / 32) {
        int j = first + threadIdx.x / 32;
        double sum = 0;
        if (j == 0)
            for (i64 i = start; i < stop; i += 32) sum += vector[i];
        else if (j < width) {
            Column column = columns[j - 1];
            const double *run = values + column.slot * stride;
#pragma unroll 8
            for (i64 i = start; i < stop; i += 32)
                sum = fma(entry(column, filled(run[picks[i]], own)), vector[i], sum);
        }
        sum = warp_sum(sum);
        if (threadIdx.x % 32 == 0 && j < width)
            parts[((i64)blockIdx.x * gridDim.y + blockIdx.y) * width + j] = sum;
    }
}

// The row and column of entry number `at` of a lower triangle.
__device__ inline void in_triangle(int at, int &a, int &b) {
    for (a = 0; at > a; a++) at -= a + 1;
    b = at;
}

// Blocks are (chains and sets, spans of rows, pairs of panels of columns). A thread sums 4 x 4.
KERNEL __launch_bounds__(THREADS, 3) crossproducts(SOURCE, i64 n_sets, i64 span, const double *__restrict__ weights,
                     double *parts) {
    __shared__ __align__(16) double left[32][PANEL + 2], right[32][PANEL + 2];
    const double *own = cells + members[blockIdx.x / n_sets] * n_cells;
    int panel_a, panel_b, a = threadIdx.x / 16, b = threadIdx.x % 16, lane = threadIdx.x % 32;
    in_triangle(blockIdx.z, panel_a, panel_b);
    if (panel_a == panel_b) in_triangle(threadIdx.x, a, b);
    a *= 4, b *= 4, panel_a *= PANEL, panel_b *= PANEL;
    bool is_busy = a < PANEL && panel_a + a < width;
    auto described = [&](int j) -> const Column & { return columns[max(min(j, (int)width - 1), 1) - 1]; };
    double sums[4][4] = {};
    i64 stop = min((blockIdx.y + 1) * span, n_rows);
    for (i64 first = blockIdx.y * span; first < stop; first += 32) {
        i64 i = min(first + lane, stop - 1), row = picks[i];
        double weight = first + lane >= stop ? 0 : weights ? weights[blockIdx.x * n_rows + i] : 1;
        for (int side = 0; side <= (panel_a != panel_b); side++) {
            const int TURNS = PANEL * 32 / THREADS, from = (side ? panel_b : panel_a) + threadIdx.x / 32;
            double x[TURNS] = {};
            if (width > 1) {
#pragma unroll
                for (int turn = 0; turn < TURNS; turn++)
                    x[turn] = values[described(from + turn * THREADS / 32).slot * stride + row];
#pragma unroll
                for (int turn = 0; turn < TURNS; turn++) x[turn] = filled(x[turn], own);
#pragma unroll
                for (int turn = 0; turn < TURNS; turn++)
                    x[turn] = entry(described(from + turn * THREADS / 32), x[turn]);
            }
#pragma unroll
            for (int turn = 0; turn < TURNS; turn++) {
                int j = from + turn * THREADS / 32;
                double value = j == 0 ? 1 : j < width ? x[turn] : 0;
                if (!side) left[lane][j % PANEL] = value * weight;
                right[lane][j % PANEL] = value;
            }
        }
        __syncthreads();
        if (is_busy)
#pragma unroll 4
            for (int t = 0; t < 32; t++)
                for (int r = 0; r < 4; r++)
                    for (int c = 0; c < 4; c++)
                        sums[r][c] = fma(left[t][a + r], right[t][b + c], sums[r][c]);
        __syncthreads();
    }
    double *out = parts + ((i64)blockIdx.x * gridDim.y + blockIdx.y) * width * width;
#pragma unroll
    for (int at = 0; at < 16; at++) {
        i64 r = panel_a + a + at / 4, c = panel_b + b + at % 4;
        if (is_busy && c <= r && r < width) out[r * width + c] = out[c * width + r] = sums[at / 4][at % 4];
    }
}

// Sums (groups, spans, size) parts over the spans.
KERNEL add_spans(const double *__restrict__ parts, i64 n_groups, i64 n_spans, i64 size, double *out) {
    i64 at = (i64)blockIdx.x * THREADS + threadIdx.x;
    if (at >= n_groups * size) return;
    const double *own = parts + at / size * n_spans * size + at % size;
    double sum = 0;
#pragma unroll 16
    for (i64 span = 0; span < n_spans; span++) sum += own[span * size];
    out[at] = sum;
}

// Blocks are (chains, runs); writes the count, mean and sum of squared deviations.
KERNEL moments(const double *__restrict__ cells, i64 n_cells, const i64 *starts,
               const bool *__restrict__ counted, double *out) {
    __shared__ double parts[3][THREADS / 32];
    const double *own = cells + blockIdx.y * n_cells;
    i64 start = starts[blockIdx.x], stop = starts[blockIdx.x + 1];
    double origin = start < stop ? own[start] : 0, sums[3] = {};
    for (i64 i = start + threadIdx.x; i < stop; i += THREADS) {
        double away = own[i] - origin;
        if (counted[i]) sums[0] += 1, sums[1] += away, sums[2] += away * away;
    }
    for (int r = 0; r < 3; r++) {
        sums[r] = warp_sum(sums[r]);
        if (threadIdx.x % 32 == 0) parts[r][threadIdx.x / 32] = sums[r];
    }
    __syncthreads();
    if (threadIdx.x) return;
    for (int r = 0; r < 3; r++)
        for (int warp = 1; warp < THREADS / 32; warp++) sums[r] += parts[r][warp];
    double spread = max(sums[2] - sums[1] * sums[1] / sums[0], 0.0);
    i64 at = (i64)blockIdx.y * gridDim.x + blockIdx.x;
    out[at] = origin + sums[1] / sums[0];
    out[at + (i64)gridDim.x * gridDim.y] = sums[0] > 1 ? spread / (sums[0] - 1) : __longlong_as_double(QUIET_NAN);
}

// ---- Noise: see draw_kernels.py.

__device__ inline u64 hash(u64 key, i64 counter) {
    u64 z = key + (u64)(counter + 1) * GOLDEN;
    z = (z ^ (z >> 30)) * FIRST_MIXER;
    z = (z ^ (z >> 27)) * SECOND_MIXER;
    return z ^ (z >> 31);
}

__device__ inline double uniform(u64 key, i64 counter) {
    return ((double)(hash(key, counter) >> 12) + 0.5) / 4503599627370496.0;
}

KERNEL uniforms(const u64 *keys, const i64 *rows, i64 n_rows, double *out) {
    i64 i = (i64)blockIdx.x * THREADS + threadIdx.x;
    if (i < n_rows) out[blockIdx.y * n_rows + i] = uniform(keys[blockIdx.y], rows[i]);
}

// ---- Ranking: a merge sort of each chain's scores, in which a thread merges RUN of them.

__device__ inline double packed(double score, i64 index, i64 mask) {
    return __longlong_as_double((__double_as_longlong(fabs(score) > TINY ? score : TINY) & ~mask) | index);
}

// Merges the sorted ranges [start, middle) and [middle, stop), and keeps RUN from `first` on.
template <typename Read>
__device__ inline void merge(Read read, int start, int middle, int stop, int first, double *out) {
    int low = max(start, first - (stop - middle)), high = min(first, middle);
    while (low < high) {
        int half = low + (high - low) / 2;
        if (read(half) <= read(middle + (first - half) - 1)) low = half + 1;
        else high = half;
    }
    int a = low, b = middle + (first - low);
    double from_a = a < middle ? read(a) : 0, from_b = b < stop ? read(b) : 0;
#pragma unroll
    for (int r = 0; r < RUN; r++) {
        bool takes_a = b >= stop || (a < middle && from_a <= from_b);
        out[r] = takes_a ? from_a : from_b;
        if (takes_a) from_a = ++a < middle ? read(a) : 0;
        else from_b = ++b < stop ? read(b) : 0;
    }
}

// Padding keeps the threads' runs in different banks of shared memory.
__device__ inline int padded(int at) { return at + at / RUN; }

KERNEL sort_tiles(const double *__restrict__ scores, i64 n, i64 mask, double *out) {
    __shared__ double tile[THREADS * (RUN + 1)];
    i64 offset = (i64)blockIdx.x * THREADS * RUN, chain = blockIdx.y * n;
    for (int at = threadIdx.x; at < THREADS * RUN; at += THREADS) {
        i64 i = offset + at;
        tile[padded(at)] = i < n ? packed(scores[chain + i], i, mask) : __longlong_as_double(0x7FFLL << 52);
    }
    __syncthreads();
    int first = threadIdx.x * RUN;
    double own[RUN];
    for (int r = 0; r < RUN; r++) own[r] = tile[padded(first + r)];
#pragma unroll
    for (int turn = 0; turn < RUN; turn++)
#pragma unroll
        for (int r = turn % 2; r + 1 < RUN; r += 2) {
            double a = own[r], b = own[r + 1];
            own[r] = a < b ? a : b, own[r + 1] = a < b ? b : a;
        }
    for (int length = RUN;; length *= 2) {
        for (int r = 0; r < RUN; r++) tile[padded(first + r)] = own[r];
        __syncthreads();
        if (length == THREADS * RUN) break;
        int start = first & -(2 * length);
        merge([&](int at) { return tile[padded(at)]; }, start, start + length, start + 2 * length, first, own);
        __syncthreads();
    }
    for (int at = threadIdx.x; at < THREADS * RUN && offset + at < n; at += THREADS)
        out[chain + offset + at] = tile[padded(at)];
}

// Merges neighbouring sorted runs of the given length.
KERNEL merge_runs(const double *__restrict__ runs, i64 n, i64 length, double *out) {
    __shared__ double tile[THREADS * (RUN + 1)];
    i64 offset = (i64)blockIdx.x * THREADS * RUN, chain = blockIdx.y * n;
    i64 first = offset + threadIdx.x * RUN, start = first & -(2 * length);
    double own[RUN];
    if (first < n) {
        merge([&](int at) { return runs[chain + at]; }, start, min(start + length, n), min(start + 2 * length, n), first, own);
        for (int r = 0; r < RUN; r++) tile[padded(threadIdx.x * RUN + r)] = own[r];
    }
    __syncthreads();
    for (int at = threadIdx.x; at < THREADS * RUN && offset + at < n; at += THREADS)
        out[chain + offset + at] = tile[padded(at)];
}

// ---- Matching: see pick_nearest and move_outwards in draw_kernels.py.

// The total bootstrap weight of the first `count` in a group of eight places.
__device__ inline double group_weight(const double *__restrict__ table, u64 key, i64 group, int count) {
    u64 word = hash(key, group);
    double total = 0;
    for (int place = 0; place < count; place++, word >>= 8) total += table[word & 255];
    return total;
}

// One block a chain writes the total weight before each group.
KERNEL accumulate(const u64 *keys, const double *__restrict__ weights, i64 n_groups, double *out) {
    __shared__ double shares[THREADS], table[256];
    for (int at = threadIdx.x; at < 256; at += THREADS) table[at] = weights[at];
    __syncthreads();
    u64 key = hash(keys[blockIdx.x], WEIGHTS);
    i64 each = (n_groups + THREADS - 1) / THREADS, start = threadIdx.x * each;
    i64 stop = min(start + each, n_groups);
    double total = 0;
    for (i64 group = start; group < stop; group++) total += group_weight(table, key, group, 8);
    shares[threadIdx.x] = total;
    __syncthreads();
    total = 0;
    for (int other = 0; other < threadIdx.x; other++) total += shares[other];
    for (i64 group = start; group < stop; group++) {
        out[blockIdx.x * n_groups + group] = total;
        total += group_weight(table, key, group, 8);
    }
}

// The first of [low, high) at which `is_before` fails.
template <typename Test> __device__ inline i64 boundary(i64 low, i64 high, Test is_before) {
    while (low < high) {
        i64 half = (low + high) / 2;
        if (is_before(half)) low = half + 1;
        else high = half;
    }
    return low;
}

// `before` is null without the bootstrap, and `eligible` where all recipients may move outwards.
KERNEL match(const double *__restrict__ ranked, i64 n_donors, i64 mask, const double *__restrict__ offered,
             const double *__restrict__ scores, const i64 *__restrict__ rows, i64 n_rows, i64 size,
             const u64 *keys, const double *__restrict__ table, const double *__restrict__ before,
             i64 n_outer, const bool *eligible, double scale, i64 *chosen) {
    i64 i = (i64)blockIdx.x * THREADS + threadIdx.x, k = blockIdx.y, cell = k * n_rows + i;
    if (i >= n_rows) return;
    const double *donors = ranked + k * n_donors;
    const i64 *bits = (const i64 *)donors;
    u64 weight_key = hash(keys[k], WEIGHTS);
    auto running = [&](i64 place) {
        if (!before) return (double)place;
        return before[k * (n_donors / 8 + 1) + place / 8] + group_weight(table, weight_key, place / 8, place % 8);
    };
    auto pick = [&](i64 start, i64 stop, int stream) {
        double base = running(start), share = uniform(hash(keys[k], stream), rows[i]);
        double wanted = base + share * (running(stop) - base);
        return boundary(start + 1, stop, [&](i64 at) { return running(at) < wanted; }) - 1;
    };
    double score = packed(scores[cell], i, mask);
    i64 low = boundary(0, n_donors - size, [&](i64 at) { return donors[at] + donors[at + size] < 2 * score; });
    i64 place = pick(low, low + size, WINDOW), found = bits[place];
    auto is_tied = [&](i64 at) { return ((bits[at] ^ found) & ~mask) == 0; };
    if ((place > 0 && is_tied(place - 1)) || (place + 1 < n_donors && is_tied(place + 1))) {
        i64 start = boundary(0, place, [&](i64 at) { return !is_tied(at); });
        place = pick(start, boundary(place, n_donors, is_tied), TIES);
    }
    i64 donor = bits[place] & mask, inwards = score < donors[0] ? 1 : -1;
    i64 end = inwards > 0 ? 0 : n_donors - 1;
    bool is_apart = (__double_as_longlong(score) ^ bits[end]) & ~mask;
    if (n_outer && is_apart && inwards * (donors[end] - score) > 0 && (!eligible || eligible[cell])) {
        double mean = 0, best = __longlong_as_double(0x7FFLL << 52);
        for (i64 j = 0; j < size; j++) mean += donors[end + inwards * j] / size;
        double wanted = offered[donor] + scale * (score - mean);
#pragma unroll 16
        for (i64 j = 0; j < n_outer; j++) {
            i64 other = bits[end + inwards * j] & mask;
            double distance = fabs(offered[other] - wanted);
            if (distance < best) best = distance, donor = other;
        }
    }
    chosen[cell] = donor;
}
