/* A line protocol over the C API, through which test_c.py compares its results with Python's.
 *
 * A request is a command and its arguments, separated by tabs. The reply is the status, followed by
 * the results or the error message. "#7" is a numeric id, and "-" is no coverage or no time.
 *
 *   load PATH, load_memory PATH
 *   track CAPACITY IDLE HISTORY, update USER LOCATION TIME [^LAT,LON]
 *   window K COVERAGE [?AT] [<LEAST] (ID [@TIME] [^LAT,LON])... [| ALLOWED...]
 *   user K COVERAGE [?AT] [<LEAST] ID [| ALLOWED...]
 *   forget USER, stats, save PATH, restore PATH
 */
#include <inttypes.h>
#include <nextloc.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_FIELD_COUNT = 4096 };

static nextloc_model* model;
static nextloc_scratch* scratch;
static nextloc_tracker* tracker;

static int print_status(nextloc_status status) {
  printf("%d", status);
  for (const char* c = nextloc_error(); status && *c; ++c)
    printf(c == nextloc_error() ? "\t%c" : "%c", *c == '\n' ? ' ' : *c);
  return status == NEXTLOC_OK;
}

static nextloc_id parse_id(const char* field) {
  const nextloc_id id = {field[0] == '#' ? NULL : field, field[0] == '#' ? atoll(field + 1) : 0};
  return id;
}

/* MILLISECONDS, or MILLISECONDS,UTC_OFFSET_SECONDS */
static int64_t parse_time(const char* field) {
  const char* comma = strchr(field, ',');
  return comma ? nextloc_local_time(atoll(field), atoi(comma + 1)) : atoll(field);
}

static nextloc_position parse_position(const char* field) {
  const nextloc_position position = {atof(field + 1), atof(strchr(field, ',') + 1)};
  return position;
}

static nextloc_status load_memory(const char* path) {
  FILE* file = fopen(path, "rb");
  fseek(file, 0, SEEK_END);
  const size_t size = (size_t)ftell(file);
  char* bytes = malloc(size ? size : 1); /* exact, so that a sanitizer detects an overread */
  rewind(file);
  const nextloc_status status = nextloc_load_memory(bytes, fread(bytes, 1, size, file), &model);
  free(bytes);
  fclose(file);
  return status;
}

static void load_model(const char* path, int from_memory) {
  nextloc_model_free(model);
  nextloc_scratch_free(scratch);
  scratch = NULL;
  const nextloc_status status = from_memory ? load_memory(path) : nextloc_load(path, &model);
  if (print_status(status ? status : nextloc_scratch_new(model, &scratch)))
    printf("\t%s\t%zu\t%zu", nextloc_model_kernel(model), nextloc_model_locations(model),
           nextloc_model_window(model));
}

static void run_prediction(char** fields, int field_count, int uses_tracker) {
  static nextloc_id ids[MAX_FIELD_COUNT], allowed[MAX_FIELD_COUNT];
  static int64_t times[MAX_FIELD_COUNT], query_time;
  static nextloc_position positions[MAX_FIELD_COUNT];
  static nextloc_prediction predictions[MAX_FIELD_COUNT];
  const size_t k = (size_t)atoi(fields[1]);
  const int has_coverage = strcmp(fields[2], "-");
  const double coverage = atof(fields[2]);
  nextloc_window window = {ids, 0, NULL, NULL};
  nextloc_query query = {NULL, NULL, 0, 0};
  for (int i = 3; i < field_count; ++i) {
    const char* field = fields[i];
    if (query.allowed) {
      allowed[query.allowed_count++] = parse_id(field);
    } else if (field[0] == '|') {
      query.allowed = allowed;
    } else if (field[0] == '?') {
      query_time = parse_time(field + 1);
      query.at = &query_time;
    } else if (field[0] == '<') {
      query.least = atof(field + 1);
    } else if (field[0] == '@') {
      times[window.length - 1] = parse_time(field + 1);
      window.times = times;
    } else if (field[0] == '^') {
      positions[window.length - 1] = parse_position(field);
      window.positions = positions;
    } else {
      ids[window.length++] = parse_id(field);
    }
  }
  size_t result_count;
  if (uses_tracker)
    print_status(has_coverage ? nextloc_tracker_candidates(tracker, ids[0], &query, coverage,
                                                           predictions, k, &result_count)
                              : nextloc_tracker_predict(tracker, ids[0], &query, predictions, k,
                                                        &result_count));
  else
    print_status(
        has_coverage
            ? nextloc_candidates(scratch, &window, &query, coverage, predictions, k, &result_count)
            : nextloc_predict(scratch, &window, &query, predictions, k, &result_count));
  for (size_t i = 0; i < result_count; ++i)
    printf("\t%s\t%" PRId64 "\t%.17g", predictions[i].location.text, predictions[i].location.number,
           predictions[i].probability);
}

static void run_request(char** fields, int field_count) {
  const char* command = fields[0];
  if (!strcmp(command, "load") || !strcmp(command, "load_memory")) {
    load_model(fields[1], strcmp(command, "load"));
  } else if (!strcmp(command, "window") || !strcmp(command, "user")) {
    run_prediction(fields, field_count, strcmp(command, "window"));
  } else if (!strcmp(command, "track")) {
    const nextloc_tracker_options options = {(size_t)atoi(fields[1]), atoll(fields[2]),
                                             (size_t)atoi(fields[3])};
    nextloc_tracker_free(tracker);
    print_status(nextloc_tracker_new(model, &options, &tracker));
  } else if (!strcmp(command, "update")) {
    const int64_t time = parse_time(fields[3]);
    const nextloc_position position = parse_position(field_count > 4 ? fields[4] : "^0,0");
    const nextloc_event event = {parse_id(fields[1]), parse_id(fields[2]),
                                 strcmp(fields[3], "-") ? &time : NULL,
                                 field_count > 4 ? &position : NULL};
    int is_accepted;
    if (print_status(nextloc_tracker_update(tracker, &event, &is_accepted)))
      printf("\t%d", is_accepted);
  } else if (!strcmp(command, "save")) {
    print_status(nextloc_tracker_save(tracker, fields[1]));
  } else if (!strcmp(command, "restore")) {
    nextloc_tracker_free(tracker);
    print_status(nextloc_tracker_restore(fields[1], model, NULL, &tracker));
  } else if (!strcmp(command, "forget")) {
    print_status(nextloc_tracker_forget(tracker, parse_id(fields[1])));
  } else {
    nextloc_stats stats;
    if (print_status(nextloc_tracker_stats(tracker, &stats)))
      printf("\t%" PRIu64 "\t%" PRIu64 "\t%" PRIu64 "\t%" PRIu64 "\t%" PRIu64 "\t%" PRIu64
             "\t%" PRIu64 "\t%.17g\t%.17g\t%.17g",
             stats.users, stats.events, stats.late, stats.repeated, stats.evicted, stats.expired,
             stats.scored, stats.accuracy, stats.stay_put, stats.unknown_share);
  }
}

int main(void) {
  static char line[1 << 16], *fields[MAX_FIELD_COUNT];
  while (fgets(line, sizeof line, stdin)) {
    int field_count = 0;
    for (char* field = strtok(line, "\t\n"); field; field = strtok(NULL, "\t\n"))
      fields[field_count++] = field;
    run_request(fields, field_count);
    putchar('\n');
  }
  nextloc_model_free(model);
  nextloc_scratch_free(scratch);
  nextloc_tracker_free(tracker);
  return 0;
}
