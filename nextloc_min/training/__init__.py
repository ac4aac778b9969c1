"""Training in PyTorch. Requires the extra "train"."""

from nextloc_min.errors import require_extra

require_extra("train", "torch", "duckdb", "scipy", "tqdm")

from nextloc_min.training.pipeline import TrainResult, train  # noqa: E402

__all__ = ["TrainResult", "train"]
