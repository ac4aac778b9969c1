// A model with its Python-side state: location ids as Python objects, and a workspace pool.
#pragma once

#include "python/id_sequence.h"  // first: Python.h must precede every standard header

#include "inference/occupancy.h"

namespace nextloc {

using OptionalTime = std::optional<int64_t>;  // milliseconds since 1970
using OptionalTimes = OptionalArray<int64_t>;

class BoundModel {
 public:
  // Borrows a workspace for one call. It is acquired and returned under the GIL, so the pool needs
  // no lock.
  class PooledWorkspace {
   public:
    explicit PooledWorkspace(BoundModel& owner);
    PooledWorkspace(PooledWorkspace&&) = default;
    ~PooledWorkspace();

    Workspace& operator*() const { return node_->workspace; }
    Workspace* operator->() const { return &node_->workspace; }

   private:
    friend class BoundModel;
    struct Node {
      Workspace workspace;
      std::unique_ptr<Node> next;
    };
    BoundModel& owner_;
    std::unique_ptr<Node> node_;
  };

  using BatchFunction = std::function<void(const Batch&)>;
  using ContextReader = std::function<Batch::ContextProvider(size_t begin, size_t end)>;

  BoundModel(std::shared_ptr<const Model> model, int max_thread_count, IdConverters converters);

  py::object decode_location(const LocationIndex& index, int32_t code) const;
  // Returns [(location, probability)].
  py::list decode_predictions(const LocationIndex& index,
                              std::span<const Prediction> predictions) const;
  // Returns {location: expected count}, ending with the unknown locations and None.
  // `unanswered_count` is the number of users for whom the model has no prediction.
  py::dict decode_occupancy(const LocationIndex& index, const Occupancy& occupancy,
                            size_t unanswered_count = 0) const;
  // Validates `query`, and sets its allowed codes from a sequence of ids unless that is None.
  void complete_query(Query& query, py::handle allowed, const LocationIndex& index) const;
  py::list forecast(const Context& context, const LocationIndex& index, int step_count, int k,
                    Workspace& workspace) const;

  // Releases the GIL, unless that would cost more than the prediction itself.
  std::optional<py::gil_scoped_release> release_gil_for_prediction() const;

  // Splits the rows into batches and calls process(batch) on each without the GIL. Ctrl-C
  // interrupts it. Unless `process` supplies the contexts itself, read_contexts(begin, end) is
  // called before each batch, with the GIL, and returns a provider of stored contexts.
  void run_batches(size_t row_count, const BatchFunction& process,
                   const ContextReader& read_contexts = {});

  const std::shared_ptr<const Model> model;
  const IdConverters converters;
  const py::tuple locations;

 private:
  int max_thread_count_;
  std::unique_ptr<PooledWorkspace::Node> free_workspaces_;
};

py::tuple create_location_tuple(const Vocabulary& vocabulary);

// The initial table size for a batch's unknown locations is at most this.
constexpr size_t kMaxReservedSlots = 1 << 13;

// The output arrays of a batch prediction, both (rows, k).
struct TopK {
  TopK(size_t row_count, int k);

  // Returns (codes, probabilities, extra_ids). extra_ids has the unknown locations in the result,
  // and None if a row has no answer. The code of extra_ids[i] is the vocabulary size plus i.
  py::object to_named_tuple(const LocationIndex& index);

  static inline NamedTupleType tuple_type;

  Array<int32_t> codes;
  Array<float> probabilities;
};

}  // namespace nextloc
