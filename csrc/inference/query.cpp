#include "inference/query.h"

#include "base/error.h"

namespace nextloc {

// The comparisons are written so that NaN fails them.
void Query::validate(const char* max_results_name) const {
  check_argument(max_results >= 1, max_results_name, " is ", max_results,
                 "; expected an integer >= 1");
  if (coverage)
    check_argument(*coverage > 0 && *coverage <= 1, "coverage is ", *coverage,
                   "; expected a probability above 0 and at most 1");
  check_argument(min_probability >= 0 && min_probability <= 1, "least is ", min_probability,
                 "; expected a probability from 0 to 1");
}

}  // namespace nextloc
