"""Python code that runs during a call, in a callback, cannot corrupt that call."""

import sys

import numpy as np
import pytest

from nextloc_min import Tracker


class CallbackColumn:
    def __init__(self, callback):
        self.callback = callback

    def __len__(self):
        return 1

    def __array__(self, dtype=None, copy=None):
        self.callback()
        return np.array([10001])


class CallbackId:
    def __init__(self, callback):
        self.callback = callback

    def __index__(self):
        self.callback()
        return 10001


TRACKER_CALLS = [
    lambda tracker, callback: tracker.update(CallbackId(callback), 10001, 1),
    lambda tracker, callback: tracker.update(10001, CallbackId(callback), 1),
    lambda tracker, callback: tracker.update_batch(CallbackColumn(callback), [10001], [1]),
    lambda tracker, callback: tracker.update_batch([10001], CallbackColumn(callback), [1]),
    lambda tracker, callback: tracker.update_batch([10001], [CallbackId(callback)], [1]),
    lambda tracker, callback: tracker.predict(10001, allowed=CallbackColumn(callback)),
    lambda tracker, callback: tracker.predict_batch([CallbackId(callback)]),
    *(
        lambda tracker, callback, name=name: getattr(tracker, name)(CallbackId(callback))
        for name in ("predict", "candidates", "window", "route", "forget", "__contains__")
    ),
]


@pytest.mark.parametrize("call", TRACKER_CALLS)
def test_a_model_swap_during_a_call_is_refused(compact, call):
    tracker, messages = Tracker(compact), []
    tracker.update(10001, 10001, 0)

    def swap_model():
        try:
            tracker.model = compact
            messages.append("swapped")
        except ValueError as error:
            messages.append(str(error))

    call(tracker, swap_model)
    assert messages and all("in use" in message for message in messages)
    tracker.model = compact


def test_a_batch_that_grows_during_the_call_does_not_overflow_the_result(compact):
    class GrowingBatch(list):
        def __len__(self):
            self.extend([[10001]] * 1000)
            return super().__len__()

    expected = compact.predict_proba([[10001]])
    assert (compact.predict_proba(GrowingBatch()) == expected).all()
    assert (compact.predict_batch(GrowingBatch(), 1).locations == 10001).all()


def test_an_array_that_overstates_its_length_is_not_read_out_of_bounds(compact):
    class OverstatedArray(np.ndarray):
        def __len__(self):
            return 1_000_000

    with pytest.raises(ValueError, match="window 2: an array of ids changed size"):
        compact.predict_batch(np.full((2, 3), 10001).view(OverstatedArray))


def test_an_interrupt_after_a_model_swap_leaves_the_tracker_consistent(compact, paper):
    def interrupt_after_swap(frame, event, function):
        if event == "c_return" and function.__name__ == "set_model":
            raise KeyboardInterrupt

    tracker = Tracker(paper)
    sys.setprofile(interrupt_after_swap)
    try:
        with pytest.raises(KeyboardInterrupt):
            tracker.model = compact
    finally:
        sys.setprofile(None)
    assert tracker.model is compact
