/* nextloc-predict MODEL LOCATION...: prints the top 5 next locations, in the format of
 * `nextloc-min predict`. The LOCATION arguments are oldest first. */
#include <nextloc.h>
#include <stdio.h>
#include <stdlib.h>

int main(int argc, char** argv) {
  if (argc < 3) {
    fprintf(stderr, "usage: %s MODEL LOCATION...\n", argv[0]);
    return 2;
  }
  const size_t length = (size_t)argc - 2;
  nextloc_id* locations = calloc(length, sizeof *locations);
  for (size_t i = 0; locations && i < length; ++i) locations[i].text = argv[2 + i];
  const nextloc_window window = {.locations = locations, .length = length};

  nextloc_model* model = NULL;
  nextloc_scratch* scratch = NULL;
  nextloc_prediction predictions[5];
  size_t count = 0;
  const int failed = nextloc_load(argv[1], &model) || nextloc_scratch_new(model, &scratch) ||
                     nextloc_predict(scratch, &window, NULL, predictions, 5, &count);
  if (failed) fprintf(stderr, "error: %s\n", nextloc_error());
  for (size_t i = 0; i < count; ++i)
    printf("%s\t%.4f\n", predictions[i].location.text, predictions[i].probability);

  nextloc_scratch_free(scratch);
  nextloc_model_free(model);
  free(locations);
  return failed;
}
