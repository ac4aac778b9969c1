"""Studies of many training runs: sweeps, tuning and the paper's table. Requires extra "train"."""

import nextloc_min.training  # noqa: F401  (first, because it checks that the extra is installed)
from nextloc_min.studies.reproduce import reproduce
from nextloc_min.studies.sweep import sweep
from nextloc_min.studies.tune import tune

__all__ = ["reproduce", "sweep", "tune"]
