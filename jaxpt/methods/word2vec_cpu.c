// Steps of word2vec with negative sampling, as one XLA custom call. word2vec_cpu.py compiles this
// file with a run's sizes as macros. It computes what `Predictor` and `RowOptimizer` do.
//
// A step has two phases, each cut into tasks. First every tile's gradients are found, from the same
// weights. Then they are added to the tables, each row's in the batch's order by a single task. So
// the result does not depend on the number of threads.

#include <math.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "xla/ffi/api/c_api.h"

#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif

typedef float Floats __attribute__((vector_size(4 * LANES), may_alias));
typedef int32_t Ints __attribute__((vector_size(4 * LANES), may_alias));

#define INLINE static inline __attribute__((always_inline))
#define FOR(i, n) for (long i = 0; i < (n); i++)
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

enum {
  ROW = (DIM + LANES - 1) / LANES,  // vectors in a row of a table
  ACROSS = WIDTH / LANES,           // vectors in one number for each word of a tile
  OUTPUTS = WIDTH + SHARED,         // a tile's output rows: its words, then its noise words
  PADDED = (OUTPUTS + 3) / 4 * 4,   // `product` works on four rows at a time
  FIRST = CBOW ? WIDTH : 0,         // of the output rows that meet every hidden vector
  SLOTS = WIDTH + PADDED,           // a tile's gradients: of its inputs, then its outputs
};

typedef Floats Row[ROW];
typedef Floats Across[ACROSS];

// What the first phase leaves to the second.
typedef struct {
  Row gradients[TILES * SLOTS];
  float squares[TILES * SLOTS];  // each gradient's mean square, for AdaGrad
  int32_t ids[TILES * SLOTS];
  float losses[TILES], counts[TILES];
  float uses[2][COUNTERS];  // of the input and the output rows, for SGD; zeros between steps
} Step;

typedef struct {
  const int32_t *words, *lines, *radii, *noise;  // of the call's first step, and on
  const float *pair_weights, *learning_rates;
  float *tables[2], *accumulators[2], *exposure, *losses, *counts;
  long rows, steps;
  Step* step;
  atomic_long taken, done;  // tasks
} Call;

typedef struct {
  Call* call;
  Row inputs[WIDTH], means[WIDTH], outputs[PADDED], d_means[WIDTH];
  Across transposed[DIM], scores[PADDED], labels[PADDED], weights;
  float differs[PADDED][WIDTH];
  int32_t slots[TILES * OUTPUTS + 1];
  const float* upcoming[WIDTH + OUTPUTS];  // rows of the tile that it will probably take next
  long unfetched;
} Thread;

INLINE void prefetch(const float* row) {
  for (int d = 0; d < DIM + 15; d += 16) __builtin_prefetch(row + MIN(d, DIM - 1), 0, 2);
}

// Arithmetic

INLINE float sum(Floats x) {
  float total = 0;
  FOR(lane, LANES) total += x[lane];
  return total;
}

INLINE float dot(const Row a, const Row b) {
  Floats total = {0};
  FOR(v, ROW) total += a[v] * b[v];
  return sum(total);
}

INLINE Floats where(Ints mask, Floats yes, Floats no) {
  return (Floats)((mask & (Ints)yes) | (~mask & (Ints)no));
}

// Four rows and `columns` vectors of `product`, summed in registers.
INLINE void block(Floats* c, const float* a, long row_stride, long k_stride, const Floats* b,
                  long depth, long width, int columns) {
  Floats sums[4][4] = {0};
  FOR(k, depth) {
    _Pragma("GCC unroll 4") FOR(r, 4) {
      _Pragma("GCC unroll 4") FOR(v, columns) {
        sums[r][v] += a[r * row_stride + k * k_stride] * b[k * width + v];
      }
    }
  }
  _Pragma("GCC unroll 4") FOR(r, 4) {
    _Pragma("GCC unroll 4") FOR(v, columns) c[r * width + v] = sums[r][v];
  }
}

// c[r] = Σ_k a[r * row_stride + k * k_stride] b[k], where rows of b and c are `width` vectors.
// Meanwhile, the next tile's rows come from memory.
INLINE void product(Thread* t, void* c, const void* a, long row_stride, long k_stride,
                    const void* b, long rows, long depth, long width) {
  const int most = LANES == 16 ? 4 : 3, rest = width % most;
  for (long r = 0; r < rows; r += 4) {
    FOR(n, 4)
      if (t->unfetched) prefetch(t->upcoming[--t->unfetched]);
    Floats* to = (Floats*)c + r * width;
    const float* from = (const float*)a + r * row_stride;
    long v = 0;
    for (; v + most <= width; v += most)
      block(to + v, from, row_stride, k_stride, (const Floats*)b + v, depth, width, most);
    if (rest) block(to + v, from, row_stride, k_stride, (const Floats*)b + v, depth, width, rest);
  }
}

// Adds -weight log σ(s) to `loss`, and returns its derivative. The C library's exp is scalar.
INLINE Floats logistic(Floats s, Floats weight, Floats* loss) {
  const Floats zero = {0};
  Floats size = where(s > 0, s, -s), x = where(size < 80, -size, zero - 80);
  // e = exp(x) = 2^n exp(r), by Taylor's series for |r| ≤ log(2) / 2.
  Ints n = __builtin_convertvector(x * 1.44269504f - 0.5f, Ints);
  Floats r = x - __builtin_convertvector(n, Floats) * 0.69314718f, e = zero + 1;
  _Pragma("GCC unroll 7") for (int k = 7; k > 0; k--) e = 1 + e * r * (1.0f / k);
  e *= (Floats)((n + 127) << 23);
  // log(1 + e) = 2 atanh(z), by its series for z ≤ 1/3.
  Floats z = e / (2 + e), series = zero;
  _Pragma("GCC unroll 7") for (int k = 13; k > 0; k -= 2) series = 1.0f / k + series * (z * z);
  *loss += weight * (2 * z * series + where(s > 0, zero, size));
  return -weight * where(s > 0, e, zero + 1) / (1 + e);
}

// The first phase

// The row behind slot s of the tile `at`, counted from the call's first.
INLINE long id_of(const Call* call, long at, long s) {
  return s < 2 * WIDTH ? call->words[at * WIDTH + s % WIDTH]
                       : call->noise[at * SHARED + s - 2 * WIDTH];
}

INLINE const float* row_of(const Call* call, long at, long s) {
  return call->tables[s >= WIDTH] + MIN(id_of(call, at, s), call->rows - 1) * DIM;
}

// The positions [first, stop) whose words predict word i, apart from i itself.
INLINE void context(const int32_t* lines, int i, int radius, int* first, int* stop) {
  *first = MAX(i - radius, 0), *stop = MIN(i + radius + 1, WIDTH);
  while (lines[*first] != lines[i]) ++*first;
  while (lines[*stop - 1] != lines[i]) --*stop;
}

static void score_tile(Thread* restrict t, long step, long tile) {
  const Call* call = t->call;
  const long at = step * TILES + tile, next = MIN(at + THREADS, call->steps * TILES - 1);
  const int32_t *words = call->words + at * WIDTH, *lines = call->lines + at * WIDTH;
  int32_t *ids = call->step->ids + tile * SLOTS, *output_ids = ids + WIDTH;
  Row *d_inputs = call->step->gradients + tile * SLOTS, *d_outputs = d_inputs + WIDTH;
  FOR(s, WIDTH + OUTPUTS) {
    ids[s] = id_of(call, at, s), t->upcoming[s] = row_of(call, next, s);
    memcpy(s < WIDTH ? t->inputs[s] : t->outputs[s - WIDTH], row_of(call, at, s), 4 * DIM);
  }
  t->unfetched = WIDTH + OUTPUTS;

  // labels[c][i] is the weight with which hidden vector i should score output row c high, if that
  // is a word of the tile, or low, if it is noise. A draw that hits the predicted word is dropped.
  float (*labels)[WIDTH] = (void*)t->labels, *weights = (float*)t->weights, count = 0;
  int firsts[WIDTH], stops[WIDTH];
  for (int c = WIDTH; c < OUTPUTS; c++)
    FOR(j, WIDTH) t->differs[c][j] = output_ids[c] != words[j] ? (float)NEGATIVES / SHARED : 0;
  if (CBOW) {
    FOR(i, WIDTH) {
      context(lines, i, call->radii[at * WIDTH + i], &firsts[i], &stops[i]);
      const int size = stops[i] - firsts[i] - 1;
      Row total = {0};
      for (int j = firsts[i]; j < stops[i]; j++)
        FOR(v, ROW) total[v] += (float)(j != i) * t->inputs[j][v];
      FOR(v, ROW) t->means[i][v] = total[v] * (1.0f / MAX(size, 1));
      count += weights[i] = size > 0;
    }
    for (int c = WIDTH; c < OUTPUTS; c++)
      FOR(i, WIDTH) labels[c][i] = t->differs[c][i] * weights[i];
  } else {
    Floats counts = {0};
    FOR(j, WIDTH) {
      FOR(i, WIDTH) labels[j][i] = (lines[i] == lines[j]) * call->pair_weights[j * WIDTH + i];
      FOR(v, ACROSS) counts += t->labels[j][v];
    }
    count = sum(counts);
    product(t, labels[WIDTH], t->differs[WIDTH], WIDTH, 1, labels, PADDED - WIDTH, WIDTH, ACROSS);
  }

  Row* hidden = CBOW ? t->means : t->inputs;
  float (*transposed)[WIDTH] = (void*)t->transposed;
  FOR(d, DIM)
    FOR(i, WIDTH) transposed[d][i] = ((float*)hidden[i])[d];
  Across* scores = t->scores;  // which then become their gradients
  product(t, scores[FIRST], t->outputs[FIRST], ROW * LANES, 1, transposed, PADDED - FIRST, DIM,
          ACROSS);
  Floats loss = {0};
  for (int c = FIRST; c < OUTPUTS; c++) {
    const float sign = c < WIDTH ? 1 : -1;
    FOR(v, ACROSS) scores[c][v] = sign * logistic(sign * scores[c][v], t->labels[c][v], &loss);
  }
  Row* d_hidden = CBOW ? t->d_means : d_inputs;
  product(t, d_outputs[FIRST], scores[FIRST], WIDTH, 1, hidden, PADDED - FIRST, WIDTH, ROW);
  product(t, d_hidden, scores[FIRST], 1, WIDTH, t->outputs[FIRST], WIDTH, OUTPUTS - FIRST, ROW);

  if (CBOW) {  // each mean meets only its own word
    float* own = (float*)scores[0];
    FOR(i, WIDTH) own[i] = dot(hidden[i], t->outputs[i]);
    FOR(v, ACROSS) scores[0][v] = logistic(scores[0][v], t->weights[v], &loss);
    memset(d_inputs, 0, sizeof(Row[WIDTH]));
    FOR(i, WIDTH) {
      Row d_mean;
      FOR(v, ROW) d_mean[v] = d_hidden[i][v] + own[i] * t->outputs[i][v];
      FOR(v, ROW) d_outputs[i][v] = own[i] * hidden[i][v];
      for (int j = firsts[i]; j < stops[i]; j++)
        FOR(v, ROW) d_inputs[j][v] += (float)(j != i) * d_mean[v];
    }
  }
  float* squares = call->step->squares + tile * SLOTS;
  if (ADAGRAD) FOR(s, WIDTH + OUTPUTS) squares[s] = dot(d_inputs[s], d_inputs[s]) / DIM;
  call->step->losses[tile] = sum(loss), call->step->counts[tile] = count;
}

// The second phase

INLINE long counter(long id) { return id < COUNTERS ? id : COUNTERS - 1 - id % (COUNTERS / 2); }

// Moves one of THREADS parts of a table. Rows that share a counter's cache line are in one part.
static void descend(Thread* restrict t, long step, int which, int part) {
  const Call* call = t->call;
  const int32_t* ids = call->step->ids;
  float *table = call->tables[which], *sums = call->accumulators[which];
  float* uses = call->step->uses[which];
  long n = 0;
  FOR(tile, TILES)
    FOR(s, which ? OUTPUTS : WIDTH) {
      const long slot = t->slots[n] = tile * SLOTS + which * WIDTH + s;
      n += (ids[slot] < call->rows) & (counter(ids[slot]) / 16 % THREADS == part);
    }
  FOR(k, n) {
    const long slot = t->slots[k];
    if (ADAGRAD)
      sums[ids[slot]] += call->step->squares[slot];
    else
      uses[counter(ids[slot])] += 1;
  }
  const Row* gradients = call->step->gradients;
  FOR(k, n) {
    const long slot = t->slots[k], id = ids[slot], soon = t->slots[MIN(k + 6, n - 1)];
    prefetch(table + (long)ids[soon] * DIM);
    prefetch((const float*)gradients[soon]);
    const float rate = call->learning_rates[step] * (ADAGRAD ? 1 / sqrtf(sums[id] + 1e-12f) : 1);
    const float scale = ADAGRAD ? rate : rate * (MAX_USES / MAX(uses[counter(id)], MAX_USES));
    float* restrict row = table + id * DIM;
    const float* restrict gradient = (const float*)gradients[slot];
    FOR(d, DIM) row[d] -= scale * gradient[d];
    if (EXPOSURE && !which && id < WORDS) call->exposure[id] += rate;
  }
  if (!ADAGRAD)
    FOR(k, n) uses[counter(ids[t->slots[k]])] = 0;
  if (!which && !part)
    FOR(tile, TILES) {
      call->losses[step] += call->step->losses[tile];
      call->counts[step] += call->step->counts[tile];
    }
}

// Threads

// Takes the call's tasks in order. A thread waits only for tasks that others have begun, so one
// that the system does not run holds up nobody for long.
static void* work(void* thread) {
  Thread* t = thread;
  Call* call = t->call;
  const long per_step = TILES + 2 * THREADS;
  for (long task; (task = atomic_fetch_add(&call->taken, 1)) < call->steps * per_step;) {
    const long step = task / per_step, k = task % per_step;
    const long earlier = step * per_step + (k < TILES ? 0 : TILES);
    for (int spins = 0; atomic_load(&call->done) < earlier; spins += spins < 2000)
      if (spins == 2000) sched_yield();
    if (k < TILES)
      score_tile(t, step, k);
    else
      descend(t, step, k - TILES < THREADS, (k - TILES) % THREADS);  // the outputs first
    atomic_fetch_add(&call->done, 1);
  }
  return NULL;
}

// XLA's interface

INLINE XLA_FFI_Buffer* argument(XLA_FFI_CallFrame* frame, int n) { return frame->args.args[n]; }
INLINE void* result(XLA_FFI_CallFrame* frame, int n) {
  return ((XLA_FFI_Buffer*)frame->rets.rets[n])->data;
}

// The arguments and results are in the order of `_take_steps` in word2vec_cpu.py.
XLA_FFI_Error* take_steps(XLA_FFI_CallFrame* frame) {
  if (frame->extension_start && frame->extension_start->type == XLA_FFI_Extension_Metadata) {
    XLA_FFI_Metadata* metadata = ((XLA_FFI_Metadata_Extension*)frame->extension_start)->metadata;
    metadata->api_version = (XLA_FFI_Api_Version){XLA_FFI_Api_Version_STRUCT_SIZE, NULL,
                                                  XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR};
    metadata->traits = 0;
    return NULL;
  }
  struct {
    Step step;
    Thread threads[THREADS];
  }* memory = NULL;
  if (posix_memalign((void**)&memory, 64, sizeof *memory)) {
    XLA_FFI_Error_Create_Args error = {XLA_FFI_Error_Create_Args_STRUCT_SIZE, NULL,
                                       "Out of memory for a step's gradients.",
                                       XLA_FFI_Error_Code_RESOURCE_EXHAUSTED};
    return frame->api->XLA_FFI_Error_Create(&error);
  }
  memset(memory->step.uses, 0, sizeof memory->step.uses);
  memset(memory->threads, 0, sizeof memory->threads);  // spare rows and columns stay zero

  const long first = *(int32_t*)argument(frame, 13)->data, skipped = first * TILES;
  Call call = {
      .tables = {result(frame, 0), result(frame, 1)},
      .accumulators = {result(frame, 2), result(frame, 3)},
      .exposure = result(frame, 4),
      .losses = result(frame, 5),
      .counts = result(frame, 6),
      .words = (int32_t*)argument(frame, 7)->data + skipped * WIDTH,
      .lines = (int32_t*)argument(frame, 8)->data + skipped * WIDTH,
      .radii = CBOW ? (int32_t*)argument(frame, 9)->data + skipped * WIDTH : NULL,
      .noise = (int32_t*)argument(frame, 10)->data + skipped * SHARED,
      .pair_weights = argument(frame, 11)->data,
      .learning_rates = argument(frame, 12)->data,
      .steps = MIN(*(int32_t*)argument(frame, 14)->data, argument(frame, 7)->dims[0] - first),
      .rows = argument(frame, 0)->dims[0],
      .step = &memory->step,
  };
  FOR(k, THREADS) memory->threads[k].call = &call;
  pthread_t helpers[THREADS];
  int started = 1;  // this thread, which can also do it all
  while (started < THREADS &&
         !pthread_create(&helpers[started], NULL, work, &memory->threads[started]))
    started++;
  work(&memory->threads[0]);
  while (--started) pthread_join(helpers[started], NULL);
  free(memory);
  return NULL;
}
