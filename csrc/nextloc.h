/* nextloc-min from C99: load a model, predict from a window of locations, and track live users.
 *
 * A function that can fail returns a status, and nextloc_error() then returns the message. Nothing
 * throws or aborts. A model is thread-safe; a scratch or a tracker is for one thread at a time.
 */
#ifndef NEXTLOC_H
#define NEXTLOC_H

#include <stddef.h>
#include <stdint.h>

#if defined(__GNUC__)
#define NEXTLOC_API __attribute__((visibility("default")))
#else
#define NEXTLOC_API
#endif

#ifdef __cplusplus
extern "C" {
#endif

typedef enum nextloc_status {
  NEXTLOC_OK = 0,
  NEXTLOC_BAD_ARGUMENT = 1,
  NEXTLOC_CANNOT_READ = 2, /* the file cannot be opened or read */
  NEXTLOC_BAD_MODEL = 3,   /* the file is corrupt, not a model, or from a later release */
  NEXTLOC_OLD_MODEL = 4,   /* the file has an earlier format; run `nextloc-min upgrade` on it */
  NEXTLOC_NO_USER = 5,     /* the user is not tracked */
  NEXTLOC_NO_ANSWER = 6,   /* the model cannot answer this window */
  NEXTLOC_NO_MEMORY = 7,
  NEXTLOC_INTERNAL = 8,
  NEXTLOC_CANNOT_WRITE = 9,
  NEXTLOC_BAD_SNAPSHOT = 10 /* the file is corrupt, not a snapshot, or has another step rule */
} nextloc_status;

/* The error message of this thread's latest failed call. Valid until its next failed call. */
NEXTLOC_API const char* nextloc_error(void);

/* A location or a user: UTF-8 text, or `number` if `text` is NULL. "857" and 857 are the same.
 * A location such as "" or "NA" is missing. */
typedef struct nextloc_id {
  const char* text;
  int64_t number;
} nextloc_id;

/* A record's GPS fix in degrees; two NaNs, or 0, 0, for none. A location outside the model's
 * vocabulary takes the first position that is passed with it. */
typedef struct nextloc_position {
  double lat, lon;
} nextloc_position;

/* `location.text` is always set, and so is `location.number` if the id is an integer in its range.
 * The text is valid until the next call on the same scratch or tracker. */
typedef struct nextloc_prediction {
  nextloc_id location;
  float probability;
} nextloc_prediction;

/* Combines milliseconds since 1970 UTC with the user's UTC offset, in seconds east. Pass the result
 * as any time, so that predictions follow daylight saving. It is opaque: do no arithmetic on it.
 * If an argument is out of range, the call that receives the result fails. */
NEXTLOC_API int64_t nextloc_local_time(int64_t time, int32_t utc_offset_seconds);

/* Query options. Zero it, or pass NULL, for the defaults. Times are milliseconds since 1970 UTC.
 * `at` needs the steps' times, and may be at most five minutes before the latest of them. */
typedef struct nextloc_query {
  const int64_t* at;         /* the query time; NULL to predict the next record, at any time */
  const nextloc_id* allowed; /* the only locations to return; NULL for no filter */
  size_t allowed_count;
  double least; /* the minimum probability of a result, from 0 to 1 */
} nextloc_query;

/* One user's latest steps, oldest first. */
typedef struct nextloc_window {
  const nextloc_id* locations;
  size_t length;
  const int64_t* times;              /* NULL, or one for each location, in order */
  const nextloc_position* positions; /* NULL, or one for each location */
} nextloc_window;

/* Models */

typedef struct nextloc_model nextloc_model;

NEXTLOC_API nextloc_status nextloc_load(const char* path, nextloc_model** model);
/* Loads the contents of a model file. `bytes` may be freed after the call. */
NEXTLOC_API nextloc_status nextloc_load_memory(const void* bytes, size_t size,
                                               nextloc_model** model);
/* A scratch or a tracker holds a reference to its model, so they may be freed in any order. */
NEXTLOC_API void nextloc_model_free(nextloc_model* model);

NEXTLOC_API size_t nextloc_model_locations(const nextloc_model* model);
NEXTLOC_API size_t nextloc_model_window(const nextloc_model* model);      /* the window size */
NEXTLOC_API const char* nextloc_model_header(const nextloc_model* model); /* JSON */
NEXTLOC_API const char* nextloc_model_kernel(const nextloc_model* model); /* such as "avx2" */

/* Prediction */

typedef struct nextloc_scratch nextloc_scratch; /* one thread's workspace */

NEXTLOC_API nextloc_status nextloc_scratch_new(const nextloc_model* model,
                                               nextloc_scratch** scratch);
NEXTLOC_API void nextloc_scratch_free(nextloc_scratch* scratch);

/* Writes up to `capacity` next locations to `out`, in descending order of probability, and their
 * number to `count`. */
NEXTLOC_API nextloc_status nextloc_predict(nextloc_scratch* scratch, const nextloc_window* window,
                                           const nextloc_query* query, nextloc_prediction* out,
                                           size_t capacity, size_t* count);
/* As nextloc_predict, but stops once the probabilities sum to `coverage`, which is in (0, 1]. */
NEXTLOC_API nextloc_status nextloc_candidates(nextloc_scratch* scratch,
                                              const nextloc_window* window,
                                              const nextloc_query* query, double coverage,
                                              nextloc_prediction* out, size_t capacity,
                                              size_t* count);

/* Tracking */

typedef struct nextloc_tracker nextloc_tracker;

/* Zero it, or pass NULL, for the defaults. */
typedef struct nextloc_tracker_options {
  size_t capacity;      /* the maximum number of users; by default 2,500,000 */
  int64_t idle_seconds; /* the idle timeout after which a user expires; by default none */
  size_t history;       /* steps stored per user; by default the longest model window so far */
} nextloc_tracker_options;

typedef struct nextloc_event {
  nextloc_id user, location;
  const int64_t* time;              /* or NULL */
  const nextloc_position* position; /* or NULL */
} nextloc_event;

/* `accuracy` and `stay_put` cover the latest 10,000 scored predictions (100,000 under time slots),
 * and `unknown_share` the latest 10,000 events. Each is NaN before the first. */
typedef struct nextloc_stats {
  uint64_t users, events, late, repeated, evicted, expired, scored;
  double accuracy, stay_put, unknown_share;
} nextloc_stats;

NEXTLOC_API nextloc_status nextloc_tracker_new(const nextloc_model* model,
                                               const nextloc_tracker_options* options,
                                               nextloc_tracker** tracker);
NEXTLOC_API void nextloc_tracker_free(nextloc_tracker* tracker);

/* Writes a snapshot to `path` atomically, with mode 0600. */
NEXTLOC_API nextloc_status nextloc_tracker_save(const nextloc_tracker* tracker, const char* path);
/* Creates a tracker from a snapshot, under any model with the same step rule. An option that is 0
 * keeps its saved value. */
NEXTLOC_API nextloc_status nextloc_tracker_restore(const char* path, const nextloc_model* model,
                                                   const nextloc_tracker_options* options,
                                                   nextloc_tracker** tracker);

/* If `taken` is not NULL, it is set to 1, or to 0 if the event was ignored as late or repeated. */
NEXTLOC_API nextloc_status nextloc_tracker_update(nextloc_tracker* tracker,
                                                  const nextloc_event* event, int* taken);
NEXTLOC_API nextloc_status nextloc_tracker_predict(nextloc_tracker* tracker, nextloc_id user,
                                                   const nextloc_query* query,
                                                   nextloc_prediction* out, size_t capacity,
                                                   size_t* count);
NEXTLOC_API nextloc_status nextloc_tracker_candidates(nextloc_tracker* tracker, nextloc_id user,
                                                      const nextloc_query* query, double coverage,
                                                      nextloc_prediction* out, size_t capacity,
                                                      size_t* count);
/* Erases a user and the positions that they supplied. Returns NEXTLOC_NO_USER if not tracked. */
NEXTLOC_API nextloc_status nextloc_tracker_forget(nextloc_tracker* tracker, nextloc_id user);
NEXTLOC_API nextloc_status nextloc_tracker_stats(const nextloc_tracker* tracker,
                                                 nextloc_stats* stats);

#ifdef __cplusplus
}
#endif

#endif
