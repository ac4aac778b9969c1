/* Times each function of nextloc.h, for bench/calls.py, which builds and runs it.
 *
 *     calls MODEL SNAPSHOT integer|text USERS < WINDOWS
 *
 * WINDOWS has kWindowCount windows of kWindowLength ids. Each call prints "name<tab>microseconds".
 */
#define _POSIX_C_SOURCE 200809L
#include <nextloc.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum {
  kWindowCount = 64,
  kWindowLength = 16,
  kIdBytes = 32,
  kMaxResults = 1 << 18,
  kMaxFileBytes = 1 << 26
};
enum { kUserStride = 7919 }; /* a prime, so that its multiples permute the users */

static const double kMinSeconds = 0.05; /* per call */
static char texts[kWindowCount][kWindowLength][kIdBytes], user_text[kIdBytes],
    file_bytes[kMaxFileBytes];
static nextloc_id ids[kWindowCount][kWindowLength];
static nextloc_prediction predictions[kMaxResults];
static int has_text_ids;
static long user_count;

static double get_seconds(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

static void check_status(nextloc_status status) {
  if (status == NEXTLOC_OK) return;
  fprintf(stderr, "%s\n", nextloc_error());
  exit(1);
}

/* Runs the statements with i = 0, 1, ..., twice as many times in each round as in the last. */
#define TIME(name, ...)                                                          \
  do {                                                                           \
    const double start_time = get_seconds();                                     \
    long i = 0;                                                                  \
    for (long end = 1; !i || get_seconds() - start_time < kMinSeconds; end *= 2) \
      for (; i < end; ++i) {                                                     \
        __VA_ARGS__;                                                             \
      }                                                                          \
    printf("%s\t%f\n", name, 1e6 * (get_seconds() - start_time) / (double)i);    \
  } while (0)

/* The id's text is valid until the next call. It is formatted by hand because sprintf would cost
 * more than an update. */
static nextloc_id get_user_id(long i) {
  long number = i % user_count * kUserStride % user_count;
  if (!has_text_ids) return (nextloc_id){.number = number};
  char* cursor = user_text;
  for (*cursor++ = 'u'; number; number /= 10) *cursor++ = (char)('0' + number % 10);
  *cursor = 0;
  return (nextloc_id){.text = user_text};
}

static void send_event(nextloc_tracker* tracker, long i) {
  const int64_t time = 1700000000000 + i;
  const nextloc_event event = {get_user_id(i),
                               ids[i % user_count % kWindowCount][i / user_count % kWindowLength],
                               &time, NULL};
  check_status(nextloc_tracker_update(tracker, &event, NULL));
}

#define WINDOW(i) (&(nextloc_window){.locations = ids[(i) % kWindowCount], .length = kWindowLength})

static void time_model(const char* path, const nextloc_model* model) {
  FILE* source = fopen(path, "rb");
  const size_t byte_count = fread(file_bytes, 1, sizeof file_bytes, source);
  fclose(source);
  nextloc_model* other;
  nextloc_scratch* scratch;
  size_t count;
  TIME("load, model_free", check_status(nextloc_load(path, &other)), nextloc_model_free(other));
  TIME("load_memory", check_status(nextloc_load_memory(file_bytes, byte_count, &other)),
       nextloc_model_free(other));
  TIME("model_window, other getters", nextloc_model_locations(model), nextloc_model_window(model),
       nextloc_model_header(model), nextloc_model_kernel(model), nextloc_error());
  TIME("scratch_new, _free", check_status(nextloc_scratch_new(model, &scratch)),
       nextloc_scratch_free(scratch));
  check_status(nextloc_scratch_new(model, &scratch));
  TIME("predict", check_status(nextloc_predict(scratch, WINDOW(i), NULL, predictions, 5, &count)));
  TIME("candidates, capacity 16",
       check_status(nextloc_candidates(scratch, WINDOW(i), NULL, 0.9, predictions, 16, &count)));
  TIME("candidates, every location",
       check_status(
           nextloc_candidates(scratch, WINDOW(i), NULL, 1, predictions, kMaxResults, &count)));
  nextloc_scratch_free(scratch);
}

static void time_tracker(const char* path, const nextloc_model* model) {
  nextloc_tracker *tracker, *other;
  nextloc_stats stats;
  size_t count;
  TIME("tracker_new, _free", check_status(nextloc_tracker_new(model, NULL, &other)),
       nextloc_tracker_free(other));
  check_status(nextloc_tracker_new(model, NULL, &tracker));
  long event_count = 0;
  while (event_count < kWindowLength * user_count) send_event(tracker, event_count++);
  TIME("tracker_predict", check_status(nextloc_tracker_predict(tracker, get_user_id(i), NULL,
                                                               predictions, 5, &count)));
  TIME("tracker_candidates, capacity 16",
       check_status(nextloc_tracker_candidates(tracker, get_user_id(i), NULL, 0.9, predictions, 16,
                                               &count)));
  TIME("tracker_stats", check_status(nextloc_tracker_stats(tracker, &stats)));
  TIME("tracker_save", check_status(nextloc_tracker_save(tracker, path)));
  TIME("tracker_restore", check_status(nextloc_tracker_restore(path, model, NULL, &other)),
       nextloc_tracker_free(other));
  TIME("tracker_update", send_event(tracker, event_count++));
  TIME("tracker_forget, then _update",
       check_status(nextloc_tracker_forget(tracker, get_user_id(event_count))),
       send_event(tracker, event_count++));
  nextloc_tracker_free(tracker);
}

int main(int argc, char** argv) {
  if (argc != 5) return 2;
  has_text_ids = !strcmp(argv[3], "text");
  user_count = atol(argv[4]);
  for (int w = 0; w < kWindowCount; ++w)
    for (int s = 0; s < kWindowLength; ++s) {
      char* text = texts[w][s];
      if (scanf("%31s", text) != 1) return 2;
      ids[w][s] = has_text_ids ? (nextloc_id){.text = text} : (nextloc_id){.number = atol(text)};
    }
  nextloc_model* model;
  check_status(nextloc_load(argv[1], &model));
  time_model(argv[1], model);
  time_tracker(argv[2], model);
  nextloc_model_free(model);
  return 0;
}
