// The activation and the recurrence of an RNN layer. Included by kernels.cpp.
#pragma once

template <class Dot>
void apply_tanh(const ActivationArgs& caller_args) {
  const ActivationArgs args = caller_args;  // a copy that the stores cannot alias
  const size_t column_count = args.column_count;
  for (int r = 0; r < args.row_count; ++r) {
    const float* input = args.input_sums + r * column_count;
    const float* recurrent =
        args.recurrent_sums ? args.recurrent_sums + args.parents[r] * column_count : nullptr;
    auto* states = static_cast<typename Dot::Input*>(args.states) + r * column_count;
    for (size_t i = 0; i < column_count; i += kLanes) {
      const Floats sums = recurrent ? load(input + i) + load(recurrent + i) : load(input + i);
      store_tanh<Dot::kStateOffset>(sums, states + i);
    }
  }
}

// A half-open range of a panel's input groups.
struct GroupRange {
  int begin, end;
};

// The work on one panel at one step. The weights of the `exclusive` groups are applied to this step
// only; those of the `shared` groups are also applied to the next step. The most recently computed
// states are read last, as their stores may be pending. That order saves 2% for a single window.
struct PanelPass {
  int step, column;
  GroupRange exclusive, shared[2];
  int32_t row_offset;  // compute_row_offset of the previous step's states
};

template <class Dot, int kVectors = kTileVectors>
void run_recurrence_panel(const RecurrenceArgs& args, const PanelPass& pass) {
  const GemmArgs& gemm = args.gemm;
  if constexpr (kHasNarrowPanels && kVectors > 1)
    if (gemm.column_count - pass.column < kVectors * kLanes)
      return run_recurrence_panel<Dot, kVectors - 1>(args, pass);
  const size_t column_count = gemm.column_count;
  const int8_t* previous_states = args.states + (pass.step - 1) * column_count;
  const char* panel = get_panel<Dot>(gemm, pass.column);

  Ints exclusive_sums[1][kVectors], sums[2][kVectors];  // rows: this step and the next
  UNROLL for (int v = 0; v < kVectors; ++v) {
    exclusive_sums[0][v] = load<Ints>((pass.step == 1 ? gemm.compensation : args.partial_sums) +
                                      pass.column + v * kLanes);
  }
  accumulate_groups<Dot>(exclusive_sums, previous_states, column_count, panel, pass.exclusive.begin,
                         pass.exclusive.end);
  UNROLL for (int v = 0; v < kVectors; ++v) {
    sums[0][v] = exclusive_sums[0][v];
    sums[1][v] = load<Ints>(gemm.compensation + pass.column + v * kLanes);
  }
  NO_UNROLL for (int i = 0; i < 2; ++i) {
    accumulate_groups<Dot>(sums, previous_states, column_count, panel, pass.shared[i].begin,
                           pass.shared[i].end);
  }
  UNROLL for (int v = 0; v < kVectors; ++v) {
    const int column = pass.column + v * kLanes;
    const size_t index = pass.step * column_count + column;
    store(args.partial_sums + column, sums[1][v]);
    const Floats total =
        dequantize_sums(gemm, sums[0][v] - pass.row_offset, column) + load(gemm.output + index);
    store_tanh<Dot::kStateOffset>(total, args.states + index);
  }
}

// A single window is limited by cache bandwidth, so this reuses each weight load across two steps.
// When a panel is processed, the preceding panels have already produced their slice of this step's
// state, so the matching rows of the panel are applied to the next step too. The next step visits
// the panels in reverse and reads only the remaining rows. Integer sums are order-independent.
template <class Dot>
void run_recurrence(const RecurrenceArgs& args) {
  static_assert(kPanelWidth % Dot::kGroupSize == 0);
  const GemmArgs& gemm = args.gemm;
  const int group_count = gemm.depth / Dot::kGroupSize;
  const int panel_count = (gemm.column_count + kPanelWidth - 1) / kPanelWidth;
  const auto get_group_index = [&](int column) {
    return column < gemm.depth ? column / Dot::kGroupSize : group_count;
  };
  apply_tanh<Dot>({gemm.output, nullptr, nullptr, args.states, 1, gemm.column_count});
  for (int step = 1; step < args.step_count; ++step) {
    const int32_t row_offset = compute_row_offset<Dot>(
        args.states + size_t{1} * (step - 1) * gemm.column_count, gemm.depth);
    for (int i = 0; i < panel_count; ++i) {
      const bool is_forward = step % 2;
      const int column = kPanelWidth * (is_forward ? i : panel_count - 1 - i);
      // Groups [begin, end) are this panel's states. In a reverse pass, [end, previous_end) are
      // those of the panel that was processed last.
      const int begin = get_group_index(column), end = get_group_index(column + kPanelWidth);
      const int previous_end = get_group_index(column + 2 * kPanelWidth);
      PanelPass pass{step, column, {begin, step == 1 ? group_count : end}, {}, row_offset};
      if (step + 1 == args.step_count) {  // no next step shares the weights
        pass.exclusive =
            is_forward ? GroupRange{0, pass.exclusive.end} : GroupRange{begin, group_count};
      } else if (is_forward) {
        pass.shared[0] = {0, begin};
      } else {
        pass.shared[0] = {previous_end, group_count};
        pass.shared[1] = {end, previous_end};
      }
      run_recurrence_panel<Dot>(args, pass);
    }
  }
}
