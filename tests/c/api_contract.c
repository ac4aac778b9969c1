/* api_contract MODEL TEST: checks the guarantees of nextloc.h on invalid arguments, lifetimes,
 * threads and allocation failure. MODEL must have the compact preset. */
#define _POSIX_C_SOURCE 200809L
#include <math.h>
#include <nextloc.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

#define CHECK(condition) check_condition(condition, __LINE__)
#define EXPECT_OK(call) CHECK((call) == NEXTLOC_OK)
#define EXPECT_ERROR(call, status, substring) \
  CHECK((call) == (status) && strstr(nextloc_error(), substring))
#define EXPECT_BAD_ARGUMENT(call, substring) EXPECT_ERROR(call, NEXTLOC_BAD_ARGUMENT, substring)

static void check_condition(int condition, int line) {
  if (condition) return;
  fprintf(stderr, "line %d failed; the latest error is: %s\n", line, nextloc_error());
  exit(1);
}

static const nextloc_id locations[] = {{"here", 0}, {NULL, 3}, {"a location with a long name", 0}};
static const nextloc_window window = {locations, 3, NULL, NULL};
static const nextloc_id ann = {"ann", 0}, latin1 = {"caf\xE9", 0};

static const char* model_path;
static nextloc_model* model;
static nextloc_scratch* scratch;
static nextloc_tracker* tracker;
static nextloc_prediction out[5];
static size_t count;

static void test_null_pointers(void) {
  nextloc_model* failed_model = model;
  nextloc_scratch* failed_scratch = scratch;
  nextloc_tracker* failed_tracker = tracker;
  nextloc_stats stats;
  const nextloc_event event = {ann, locations[0], NULL, NULL};
  CHECK(!strcmp(nextloc_error(), ""));
  EXPECT_BAD_ARGUMENT(nextloc_load(NULL, &failed_model), "path is NULL");
  CHECK(!failed_model);
  failed_model = model;
  EXPECT_BAD_ARGUMENT(nextloc_load("", NULL), "model is NULL");
  EXPECT_BAD_ARGUMENT(nextloc_load_memory(NULL, 9, &failed_model), "bytes is NULL");
  EXPECT_BAD_ARGUMENT(nextloc_load_memory("", 0, NULL), "model is NULL");
  EXPECT_BAD_ARGUMENT(nextloc_scratch_new(NULL, &failed_scratch), "model is NULL");
  EXPECT_BAD_ARGUMENT(nextloc_scratch_new(model, NULL), "scratch is NULL");
  EXPECT_BAD_ARGUMENT(nextloc_tracker_new(NULL, NULL, &failed_tracker), "model is NULL");
  EXPECT_BAD_ARGUMENT(nextloc_tracker_new(model, NULL, NULL), "tracker is NULL");
  CHECK(!failed_model && !failed_scratch && !failed_tracker);
  CHECK(!nextloc_model_locations(NULL) && !nextloc_model_window(NULL));
  CHECK(!*nextloc_model_header(NULL) && !*nextloc_model_kernel(NULL));

  count = 1;
  EXPECT_BAD_ARGUMENT(nextloc_predict(NULL, &window, NULL, out, 5, &count), "scratch is NULL");
  CHECK(count == 0);
  EXPECT_BAD_ARGUMENT(nextloc_predict(scratch, NULL, NULL, out, 5, &count), "window is NULL");
  EXPECT_BAD_ARGUMENT(nextloc_predict(scratch, &window, NULL, NULL, 5, &count), "out is NULL");
  EXPECT_BAD_ARGUMENT(nextloc_candidates(scratch, &window, NULL, 0.5, out, 5, NULL),
                      "count is NULL");
  const nextloc_window null_locations = {NULL, 3, NULL, NULL};
  EXPECT_BAD_ARGUMENT(nextloc_predict(scratch, &null_locations, NULL, out, 5, &count),
                      "locations is NULL");
  const nextloc_query query = {NULL, NULL, 2, 0};
  EXPECT_BAD_ARGUMENT(nextloc_predict(scratch, &window, &query, out, 5, &count), "allowed is NULL");

  EXPECT_BAD_ARGUMENT(nextloc_tracker_update(NULL, &event, NULL), "tracker is NULL");
  EXPECT_BAD_ARGUMENT(nextloc_tracker_update(tracker, NULL, NULL), "event is NULL");
  EXPECT_BAD_ARGUMENT(nextloc_tracker_predict(NULL, ann, NULL, out, 5, &count), "tracker is NULL");
  EXPECT_BAD_ARGUMENT(nextloc_tracker_candidates(tracker, ann, NULL, 1, NULL, 5, &count),
                      "out is NULL");
  EXPECT_BAD_ARGUMENT(nextloc_tracker_forget(NULL, ann), "tracker is NULL");
  EXPECT_BAD_ARGUMENT(nextloc_tracker_stats(NULL, &stats), "tracker is NULL");
  EXPECT_BAD_ARGUMENT(nextloc_tracker_stats(tracker, NULL), "stats is NULL");
  nextloc_model_free(NULL);
  nextloc_scratch_free(NULL);
  nextloc_tracker_free(NULL);
}

static void test_invalid_values(void) {
  nextloc_model* failed_model;
  EXPECT_ERROR(nextloc_load("absent.npz", &failed_model), NEXTLOC_CANNOT_READ,
               "absent.npz: No such file");
  EXPECT_ERROR(nextloc_load(".", &failed_model), NEXTLOC_CANNOT_READ, "directory");
  EXPECT_ERROR(nextloc_load_memory("", 0, &failed_model), NEXTLOC_BAD_MODEL, "truncated file");

  EXPECT_BAD_ARGUMENT(nextloc_predict(scratch, &window, NULL, out, 0, &count), "capacity");
  const double coverages[] = {0, -1, 1.5, NAN, INFINITY};
  for (int i = 0; i < 5; ++i)
    EXPECT_BAD_ARGUMENT(nextloc_candidates(scratch, &window, NULL, coverages[i], out, 5, &count),
                        "coverage");
  const nextloc_window empty = {NULL, 0, NULL, NULL}, latin1_window = {&latin1, 1, NULL, NULL};
  EXPECT_ERROR(nextloc_predict(scratch, &empty, NULL, out, 5, &count), NEXTLOC_NO_ANSWER, "empty");
  EXPECT_BAD_ARGUMENT(nextloc_predict(scratch, &latin1_window, NULL, out, 5, &count), "UTF-8");
  const nextloc_query latin1_query = {NULL, &latin1, 1, 0},
                      single_location_query = {NULL, locations, 1, 0};
  EXPECT_BAD_ARGUMENT(nextloc_predict(scratch, &window, &latin1_query, out, 5, &count), "UTF-8");
  EXPECT_OK(nextloc_predict(scratch, &window, &single_location_query, out, SIZE_MAX, &count));
  CHECK(count == 1);

  int64_t times[] = {0, 1000, 2000};
  nextloc_position positions[] = {{NAN, NAN}, {41.1, -8.6}, {41.2, -8.6}};
  const nextloc_window timed_window = {locations, 3, times, positions};
  const int64_t invalid_time = INT64_MIN;
  const nextloc_query valid_query = {&times[2], NULL, 0, 0},
                      invalid_query = {&invalid_time, NULL, 0, 0};
  EXPECT_OK(nextloc_predict(scratch, &timed_window, &valid_query, out, 5, &count));
  EXPECT_BAD_ARGUMENT(nextloc_predict(scratch, &timed_window, &invalid_query, out, 5, &count),
                      "time");
  positions[2].lon = NAN;
  EXPECT_BAD_ARGUMENT(nextloc_predict(scratch, &timed_window, NULL, out, 5, &count), "latitude");
  positions[2].lon = -8.6;
  times[2] = INT64_MAX;
  EXPECT_BAD_ARGUMENT(nextloc_predict(scratch, &timed_window, NULL, out, 5, &count), "time");

  nextloc_tracker* failed_tracker;
  const nextloc_tracker_options excessive_capacity = {SIZE_MAX, 0, 0}, negative_idle = {0, -1, 0};
  EXPECT_BAD_ARGUMENT(nextloc_tracker_new(model, &excessive_capacity, &failed_tracker), "capacity");
  EXPECT_BAD_ARGUMENT(nextloc_tracker_new(model, &negative_idle, &failed_tracker), "idle");
  EXPECT_BAD_ARGUMENT(nextloc_tracker_restore(model_path, model, &negative_idle, &failed_tracker),
                      "idle");
  const nextloc_position invalid_position = {1e300, 0};
  const nextloc_event events[] = {{latin1, ann, NULL, NULL},
                                  {ann, latin1, NULL, NULL},
                                  {{"", 0}, ann, NULL, NULL},
                                  {ann, ann, &invalid_time, NULL},
                                  {ann, ann, NULL, &invalid_position}};
  const char* messages[] = {"UTF-8", "UTF-8", "user is missing", "time", "latitude"};
  for (int i = 0; i < 5; ++i) {
    int is_accepted = 1;
    EXPECT_BAD_ARGUMENT(nextloc_tracker_update(tracker, &events[i], &is_accepted), messages[i]);
    CHECK(!is_accepted);
  }
  EXPECT_BAD_ARGUMENT(nextloc_tracker_predict(tracker, ann, &invalid_query, out, 5, &count),
                      "time");
  EXPECT_ERROR(nextloc_tracker_predict(tracker, ann, NULL, out, 5, &count), NEXTLOC_NO_USER,
               "'ann'");
  EXPECT_ERROR(nextloc_tracker_forget(tracker, ann), NEXTLOC_NO_USER, "'ann'");
  nextloc_stats stats;
  EXPECT_OK(nextloc_tracker_stats(tracker, &stats));
  CHECK(!stats.users && !stats.events && isnan(stats.accuracy));
}

static void test_lifetimes(void) {
  CHECK(strstr(nextloc_model_header(model), "\"compact\"") != NULL);
  nextloc_model_free(model);
  model = NULL;
  /* A prediction's text may be an argument of the next call. */
  const nextloc_query filter_query = {NULL, &locations[2], 1, 0};
  EXPECT_OK(nextloc_predict(scratch, &window, &filter_query, out, 5, &count));
  const nextloc_window aliasing_window = {&out[0].location, 1, NULL, NULL};
  const nextloc_query aliasing_query = {NULL, &out[0].location, 1, 0};
  EXPECT_OK(nextloc_predict(scratch, &aliasing_window, &aliasing_query, out, 5, &count));
  CHECK(count == 1 && !strcmp(out[0].location.text, locations[2].text));

  const nextloc_event event = {ann, out[0].location, NULL, NULL};
  EXPECT_OK(nextloc_tracker_update(tracker, &event, NULL));
  EXPECT_OK(nextloc_tracker_predict(tracker, ann, &filter_query, out, 5, &count));
  CHECK(count == 1 && !strcmp(out[0].location.text, locations[2].text));
}

static void* run_worker(void* name) {
  nextloc_scratch* thread_scratch;
  nextloc_tracker* thread_tracker;
  nextloc_prediction prediction;
  size_t result_count;
  const nextloc_id untracked_user = {name, 0};
  EXPECT_OK(nextloc_scratch_new(model, &thread_scratch));
  EXPECT_OK(nextloc_tracker_new(model, NULL, &thread_tracker));
  for (int i = 0; i < 200; ++i) {
    const nextloc_event event = {ann, locations[i % 3], NULL, NULL};
    EXPECT_OK(nextloc_tracker_update(thread_tracker, &event, NULL));
    EXPECT_OK(nextloc_tracker_predict(thread_tracker, ann, NULL, &prediction, 1, &result_count));
    EXPECT_OK(nextloc_predict(thread_scratch, &window, NULL, &prediction, 1, &result_count));
    CHECK(prediction.probability == out[0].probability);
    EXPECT_ERROR(nextloc_tracker_forget(thread_tracker, untracked_user), NEXTLOC_NO_USER, name);
  }
  nextloc_scratch_free(thread_scratch);
  nextloc_tracker_free(thread_tracker);
  return NULL;
}

static void test_threads(void) {
  char* names[] = {"first", "second", "third", "fourth"};
  pthread_t threads[4];
  EXPECT_OK(nextloc_predict(scratch, &window, NULL, out, 1, &count));
  for (int i = 0; i < 4; ++i) CHECK(!pthread_create(&threads[i], NULL, run_worker, names[i]));
  for (int i = 0; i < 4; ++i) pthread_join(threads[i], NULL);
  CHECK(!strcmp(nextloc_error(), ""));
}

static void test_out_of_memory(void) {
  const struct rlimit limit = {32 << 20, 32 << 20};
  CHECK(!setrlimit(RLIMIT_AS, &limit));
  nextloc_event event = {{NULL, 0}, {NULL, 0}, NULL, NULL};
  while (event.user.number < 2000000 && !nextloc_tracker_update(tracker, &event, NULL))
    event.location.number = ++event.user.number;
  CHECK(!strcmp(nextloc_error(), "out of memory"));
  nextloc_tracker_free(tracker);
  tracker = NULL;
  EXPECT_OK(nextloc_predict(scratch, &window, NULL, out, 5, &count));
}

int main(int argc, char** argv) {
  CHECK(argc == 3);
  model_path = argv[1];
  EXPECT_OK(nextloc_load(model_path, &model));
  EXPECT_OK(nextloc_scratch_new(model, &scratch));
  EXPECT_OK(nextloc_tracker_new(model, NULL, &tracker));
#define RUN_TEST(name) (!strcmp(argv[2], #name) && (test_##name(), 1))
  CHECK(RUN_TEST(null_pointers) || RUN_TEST(invalid_values) || RUN_TEST(lifetimes) ||
        RUN_TEST(threads) || RUN_TEST(out_of_memory));
  nextloc_scratch_free(scratch);
  nextloc_tracker_free(tracker);
  nextloc_model_free(model);
  /* LeakSanitizer would treat anything that these globals point to as reachable. */
  model = NULL, scratch = NULL, tracker = NULL;
  return 0;
}
