"""Reproduces Table I of the paper, with the measured values beside the published ones."""

from __future__ import annotations

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from nextloc_min._io import FilePath, check_output_directory, format_table
from nextloc_min._train_options import TrainOptions
from nextloc_min.data.simulated_city import PAPER_LOCATION_COUNT, PAPER_PATH_COUNT, is_simulated
from nextloc_min.data.split import Split
from nextloc_min.errors import DataError
from nextloc_min.evaluation.baselines import BASELINE_NAMES
from nextloc_min.studies.runs import RunResult, measure_run
from nextloc_min.training import devices
from nextloc_min.training.config import create_plan
from nextloc_min.training.job import create_job
from nextloc_min.training.networks import count_parameters
from nextloc_min.training.pipeline import parse_study_options, read_split

logger = logging.getLogger(__name__)

_PROTOCOL_OPTIONS = {"preset", "split", "test_share"}
_SHARED_OPTIONS = ("seed", "device", "minutes", "share", "iterations")  # apply to every network
_PUBLISHED_ROWS = {  # of the paper's network, and of Crivellari's
    "architecture": ("RNN", "LSTM"),
    "layers": ("2", "2"),
    "embedding": ("10", "100"),
    "hidden units": ("533", "4,000"),
    "window": ("5", "4"),
    "locations": ("2,134", "2,134"),
    "test accuracy, %": ("82.54", "80.16"),
    "parameters": ("2M", "202M"),
    "size in float32, MB": ("8", "791"),
    "peak memory, MB": ("317", "6,929"),
    "training, minutes": ("52", "237"),
    "iterations": ("200,000", ""),
}


def _format_column(result: RunResult) -> list[str]:
    sizes = (result[name] for name in ("layers", "embedding", "hidden", "window", "locations"))
    is_trained = "test" in result
    return [
        result["cell"].upper(),
        *(f"{size:,}" for size in sizes),
        f"{100 * result['test']['model']:.2f}" if is_trained else "not trained",
        f"{result['parameters']:,}",
        f"{4 * result['parameters'] / 1e6:,.1f}",
        f"{result['peak_memory_mb']:,}" if is_trained else "",
        f"{result['training_seconds'] / 60:.1f}" if is_trained else "",
        f"{result['iterations_run']:,}" if is_trained else "",
    ]


def _format_results(results: dict[str, RunResult], split: Split, device: torch.device) -> str:
    published, lines = _PUBLISHED_ROWS.copy(), []
    if is_simulated(split.train):
        published["test accuracy, %"] = "-", "-"
        lines.append("Simulated data: its accuracy is not comparable with the published one.\n")
    columns = [
        ["", *published],
        ["paper, published", *(paper for paper, _ in published.values())],
        ["paper, here", *_format_column(results["paper"])],
        ["Crivellari, published", *(crivellari for _, crivellari in published.values())],
        ["Crivellari, here", *_format_column(results["crivellari"])],
        ["compact, here", *_format_column(results["compact"])],
    ]
    test_result = results["paper"]["test"]
    baselines = ", ".join(f"{name} {100 * test_result[name]:.2f}" for name in BASELINE_NAMES)
    path_count = sum(len(paths) for paths in (split.train, split.valid, split.test) if paths)
    lines += [
        format_table(list(zip(*columns, strict=True))),
        f"\nBaselines' test accuracy, %: {baselines}",
        f"{path_count:,} paths and {len(split.train.dataset.ids):,} locations "
        f"(the paper: {PAPER_PATH_COUNT:,} and {PAPER_LOCATION_COUNT:,}). "
        f"All are scored on the same {test_result['targets']:,} targets.",
        f"Published memory and time are of an RTX 4090; here they are of {device}.",
    ]
    return "\n".join(lines)


@devices.translate_oom_errors()
def reproduce(
    data: Any,
    output_directory: FilePath,
    *,
    crivellari: bool = False,
    progress: bool = True,
    **options: Any,
) -> str:
    """Follow the paper's protocol. `progress` and the exceptions are as in `train`.

    Args:
        data: The Changchun files, or those of `nextloc-min simulate`.
        output_directory: Caches finished runs, so that repeating an interrupted call resumes it.
        crivellari: Whether to train Crivellari's baseline too, which has 202 million parameters.
        **options: As in `train`, for the paper's network. The other networks share only `seed`,
            `device`, `minutes`, `share` and `iterations`, and Crivellari's also `full_schedule`.

    Returns:
        Table I as text.
    """
    devices.require_single_process("reproduce")
    fixed = [name for name in ("valid", "places") if options.pop(name, None) is not None]
    if fixed := fixed + sorted(options.keys() & _PROTOCOL_OPTIONS):
        flag = "--" + fixed[0].replace("_", "-")
        raise ValueError(f"the paper's protocol fixes the presets and the split; omit {flag}")
    paper_options, read_options = parse_study_options({"preset": "paper", **options})
    check_output_directory(Path(output_directory))
    split = read_split(data, None, paper_options, read_options)
    paths = split.train
    if paths.has_person_ids or set((paths.end - paths.begin).tolist()) != {24} or not split.test:
        raise DataError(
            "reproduce needs the Changchun layout (n,h01,...,h24); for other data, use train"
        )

    jobs = {"paper": create_job(split, paper_options)}
    config, device = jobs["paper"].plan.config, jobs["paper"].device
    shared = {name: getattr(paper_options, name) for name in _SHARED_OPTIONS}
    compact = TrainOptions(window=config.window, **shared)
    # --iterations can shorten the compact run, but not extend it beyond its default.
    default_compact = replace(compact, iterations=None)
    if (compact.iterations or 0) > create_plan(default_compact, paths, 0).schedule.iterations:
        compact = default_compact
    jobs["compact"] = create_job(split, compact, config.window)
    baseline = TrainOptions("crivellari", full_schedule=paper_options.full_schedule, **shared)
    results: dict[str, RunResult] = {}
    if crivellari:
        jobs["crivellari"] = create_job(split, baseline, config.window)
    else:
        plan = create_plan(baseline, paths, config.location_count)
        sizes = {"locations": config.location_count, "parameters": count_parameters(plan.config)}
        results["crivellari"] = plan.to_option_values() | sizes
    for name in list(jobs):  # pop each job, so that the peak memory of the next one excludes it
        logger.info("training %s", name)
        results[name] = measure_run(jobs.pop(name), Path(output_directory), progress)
    return _format_results(results, split, device)
