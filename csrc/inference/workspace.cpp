#include "inference/workspace.h"

namespace nextloc {

Distribution get_last_step_distribution(const Context& context) {
  alignas(64) static constexpr float kMass[kFloatPadding] = {1};
  return {.mass = kMass, .codes = context.codes + context.length - 1, .count = 1, .scale = 1};
}

Workspace::Workspace(const Model& model)
    : model(model),
      state(model),
      ranker(model.get_kernels(), model.get_prior()),
      location_index(model.create_location_index()),
      contexts(model.get_block_size()),
      rows(contexts.size()),
      buffers(contexts.size(), model.get_config().window_size),
      deduplicator(model.get_config()) {
  location_index.reserve_slots(4 * model.get_config().window_size);
}

Distribution Workspace::compute_distribution(const Context& context) {
  if (context.is_last_step_queried) return get_last_step_distribution(context);
  Distribution result{};
  model.compute_distributions(&context, 1, state, [&result](int, const Distribution& distribution) {
    result = distribution;
  });
  return result;
}

}  // namespace nextloc
