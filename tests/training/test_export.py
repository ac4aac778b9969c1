"""Agreement of the kernel with PyTorch, and the selection of the export precision."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import reference
from helpers.training_runs import create_cpu_job

from nextloc_min import Model, _kernel
from nextloc_min.data.paths import create_missing_positions
from nextloc_min.data.windows import Batch
from nextloc_min.evaluation.scoring import score_batch
from nextloc_min.schema.step_rule import StepRule
from nextloc_min.training.attention import _SumTableRows
from nextloc_min.training.config import CompactConfig, MaskingRates, PaperConfig
from nextloc_min.training.dataset import CompactCollator, PaperCollator
from nextloc_min.training.export import Exporter, export_network, finetune_quantized
from nextloc_min.training.networks import create_network
from nextloc_min.training.pipeline import calibrate_and_export, parse_options
from nextloc_min.training.trainer import fit_network


def create_config(config_class, sizes, **fields):
    names = "location_count", "window", "embedding_size", "hidden_size", "layer_count"
    return config_class(**dict(zip(names, sizes, strict=True)), **fields)


CONFIGS = [
    create_config(PaperConfig, (7, 1, 3, 5, 1)),
    create_config(PaperConfig, (33, 5, 10, 67, 2), norm="batch"),
    create_config(PaperConfig, (130, 3, 0, 17, 3), norm="batch"),
    create_config(CompactConfig, (0, 9, 16, 48, 2)),
    create_config(CompactConfig, (21, 2, 7, 13, 1), norm="batch"),
    create_config(CompactConfig, (90, 40, 18, 35, 3)),
    create_config(CompactConfig, (30, 70, 0, 20, 2)),
]
FIX_FIELDS = {"geometry": "degrees", "has_fixes": True}
DETAILED_CONFIGS = [
    create_config(CompactConfig, (30, 70, 0, 20, 2), has_times=True),
    create_config(CompactConfig, (40, 9, 0, 20, 2), geometry="grid"),
    create_config(CompactConfig, (0, 9, 0, 20, 2), has_times=True, **FIX_FIELDS),
    create_config(CompactConfig, (60, 4, 0, 20, 2), **FIX_FIELDS),
    create_config(CompactConfig, (60, 30, 6, 20, 2), has_times=True, **FIX_FIELDS),
]


def assert_kernel_matches(network, collator, model, windows):
    """PyTorch's loss for a target equals the negative log of the kernel's probability."""

    def get_code(location):
        return int(location[1:]) if str(location)[0] == "?" else model.locations.index(location)

    locations, unpadded = model.locations, [row[row >= 0] for row in windows]
    ids, probabilities = model.predict_batch(
        [
            [locations[code] if code < len(locations) else f"?{code}" for code in row]
            for row in unpadded
        ],
        model.window + len(model.locations),
    )
    codes = np.array([[get_code(location) for location in row] for row in ids], np.int32)
    row, column = np.nonzero(probabilities)
    inputs = collator.collate(Batch(windows[row], codes[row, column], row, row))
    top_codes, losses = network.predict(inputs)
    assert np.abs(np.exp(-losses.numpy()) - probabilities[row, column]).max() < 1e-5
    assert np.mean(top_codes.numpy() == codes[row, 0]) > 0.98


def create_random_network(config):
    torch.manual_seed(0)
    network = create_network(config).eval()
    with torch.no_grad():
        for tensor in network.state_dict().values():
            tensor += (0.1 * torch.randn(tensor.shape)).to(tensor.dtype)
        if "embedding" in config.feature_groups:
            network.encoder.embedding.weight.copy_(network.encoder.embedding.weight.half())
    if "times" in config.feature_groups:
        network.attention.round_to_float16()
    return network


def create_collator(config, tables, positions=None):
    if isinstance(config, PaperConfig):
        return PaperCollator(config, torch.device("cpu"))
    positions = create_missing_positions(config.location_count) if positions is None else positions
    statistics = [tables], positions, np.zeros(0, np.intp), StepRule(), False
    return CompactCollator(config, torch.device("cpu"), MaskingRates(), *statistics)


@pytest.mark.parametrize("isa", _kernel.get_supported_isas())
@pytest.mark.parametrize("config", CONFIGS)
def test_random_weights_agree_with_pytorch(isa, config):
    rng, network = np.random.default_rng(0), create_random_network(config)
    is_compact = isinstance(config, CompactConfig)
    tables = reference.generate_transition_tables(rng, config.location_count) if is_compact else {}
    model_data = export_network(
        network, list(range(config.location_count)), tables, StepRule(), "float32"
    )
    codes = [*range(min(config.location_count, 5)), *[500, 501] * is_compact]
    windows = rng.choice(codes, (60, config.window)).astype(np.int32)
    if is_compact:
        windows[np.arange(config.window) < rng.integers(config.window, size=(60, 1))] = -1
    assert_kernel_matches(
        network, create_collator(config, tables), Model(model_data, isa=isa), windows
    )


def assert_kernel_matches_with_details(network, collator, model_data, batch):
    """Compare every location as the target, with and without each optional input."""
    known_count, row_count = network.config.location_count, len(batch.targets)
    code_count = known_count + 8
    expanded = batch.select(np.arange(row_count).repeat(code_count))
    expanded = replace(expanded, targets=np.tile(np.arange(code_count, dtype=np.int32), row_count))
    omitted_times = ["query_seconds"], ["seconds", "query_seconds"]
    for omitted in ([], *omitted_times, ["fixes"], ["location_positions"]):
        masked = replace(expanded, **dict.fromkeys(omitted))
        top_codes, losses = network.predict(collator.collate(masked))
        for isa in _kernel.get_supported_isas():
            scores = score_batch(Model(model_data, isa=isa), masked, time_given=True)
            assert np.abs(np.exp(-losses.numpy()) - scores.target_probabilities).max() < 1e-5, (
                omitted
            )
            assert np.mean(top_codes.numpy() == scores.top_codes) > 0.98


@pytest.mark.parametrize("config", DETAILED_CONFIGS)
def test_random_weights_agree_with_pytorch_on_times_and_positions(config):
    rng, network = np.random.default_rng(0), create_random_network(config)
    is_grid, known_count = config.geometry == "grid", config.location_count
    ids = reference.generate_grid_ids(rng, known_count) if is_grid else list(range(known_count))
    tables = reference.generate_transition_tables(rng, max(known_count - 10, 0))
    positions = reference.generate_positions(rng, known_count + 8, config.geometry)
    if is_grid:
        positions[:known_count] = [_kernel.parse_grid_cell(location) for location in ids]
    model_data = export_network(
        network, ids, tables, StepRule(), "float32", positions[:known_count]
    )

    row_count = 20
    visited = [*range(min(known_count, 5)), *range(max(known_count - 2, 0), known_count + 4)]
    windows = rng.choice(visited, (row_count, config.window)).astype(np.int32)
    windows[np.arange(config.window) < rng.integers(config.window, size=(row_count, 1))] = -1
    times = np.array([reference.generate_times(rng, config.window + 1) for _ in windows])
    seconds, query_seconds = times[:, :-1].copy(), times[:, -1].copy()
    seconds[::5], query_seconds[::3] = _kernel.NO_TIME, _kernel.NO_TIME  # mixed attention modes
    fixes = reference.generate_positions(rng, 3 * row_count).reshape(row_count, 3, 2)
    rows = np.arange(row_count)
    batch = Batch(windows, rows, rows, rows, seconds, query_seconds, fixes, positions)
    collator = create_collator(
        config, tables, None if config.geometry == "none" else positions[:known_count]
    )
    assert_kernel_matches_with_details(network, collator, model_data, batch)


def test_unrolled_layers_equal_pytorch_rnn():
    network, codes = create_network(CONFIGS[1]).eval(), torch.randint(33, (8, 5))
    encoder = network.encoder
    expected = network.head(encoder.norm(encoder.rnn(encoder.embedding(codes.T))[0][-1]))
    collator = create_collator(CONFIGS[1], {})
    inputs = collator.collate(Batch(codes.numpy(), np.zeros(8), None, None))
    assert torch.allclose(network.compute_outputs(inputs), expected, atol=1e-6)


@pytest.mark.parametrize("options", [{"preset": "paper"}, {}, {"embedding": 6}])
def test_trained_weights_agree_with_pytorch(city, options):
    job = create_cpu_job(
        city, **options, iterations=80, batch_size=128, learning_rate=0.01, precision="float32"
    )
    network, progress = fit_network(job)
    model_data = calibrate_and_export(network, job, progress)
    windows = next(job.valid_windows.iter_batches(max_windows=100)).windows
    for isa in _kernel.get_supported_isas():
        assert_kernel_matches(network, job.collator, Model(model_data, isa=isa), windows)


def test_weights_trained_on_fixes_agree_with_pytorch(tmp_path):
    rng, rows = np.random.default_rng(0), ["user,time,lat,lon"]
    for user in range(20):
        times = 1_700_000_000 + rng.integers(1, 600, 40).cumsum()
        fixes = rng.normal(0, 0.002, (40, 2)).cumsum(axis=0) + np.array([47.37, 8.54])
        rows += [f"u{user},{t},{lat},{lon}" for t, (lat, lon) in zip(times, fixes, strict=True)]
    (tmp_path / "fixes.csv").write_text("\n".join(rows))
    job = create_cpu_job(tmp_path / "fixes.csv", iterations=30, batch_size=64, precision="float32")
    assert {"times", "geography", "fixes"} <= set(job.plan.config.feature_groups)
    network, progress = fit_network(job)
    model_data = calibrate_and_export(network, job, progress)
    assert_kernel_matches_with_details(
        network, job.collator, model_data, next(job.valid_windows.iter_batches(max_windows=20))
    )


PAPER_OPTIONS = {
    "preset": "paper",
    "hidden": 64,
    "iterations": 150,
    "batch_size": 128,
    "learning_rate": 0.01,
}


@pytest.fixture(scope="module")
def trained_network(city):
    return fit_network(create_cpu_job(city, **PAPER_OPTIONS))[0]


def compute_divergence(model_data, reference_data, windows):
    """Return the mean Kullback-Leibler divergence of `model_data` from `reference_data`."""
    expected = Model(reference_data).predict_proba(windows).astype(float) + 1e-30
    actual = Model(model_data).predict_proba(windows).astype(float) + 1e-30
    return (expected * np.log(expected / actual)).sum(axis=1).mean()


def export_best_precision(network, job, max_finetune_iterations):
    return Exporter(network, job).export_full_width(max_finetune_iterations)


def test_small_network_is_exported_in_int8(city, trained_network):
    job = create_cpu_job(city, **PAPER_OPTIONS)
    assert export_best_precision(trained_network, job, 150).header["precision"] == "int8"


def test_large_network_gets_the_smallest_acceptable_precision(city, trained_network, monkeypatch):
    monkeypatch.setattr("nextloc_min.training.export._MIN_INT4_PARAMETERS", 0)
    job, network = create_cpu_job(city, **PAPER_OPTIONS), trained_network.fold_batch_norm()
    assert export_best_precision(network, job, 150).header["precision"] == "int4"
    # A weight offset common to all locations changes no probability, but coarsens the scales.
    network.head.weight.data[:, 0] += 3
    assert export_best_precision(network, job, 1).header["precision"] == "int8"
    network.head.weight.data[:, 0] += 500
    header = export_best_precision(network, job, 1).header
    assert header["precision"] == "float32" and "int8 costs" in header["notes"][0]
    for requested in ("int8", "int4"):
        job = create_cpu_job(city, **PAPER_OPTIONS, precision=requested)
        header = export_best_precision(network, job, 1).header
        assert header["precision"] == requested and f"{requested} costs" in header["notes"][0]


def test_log_loss_alone_can_reject_a_precision(city, trained_network, monkeypatch):
    monkeypatch.setattr("nextloc_min.training.export.MAX_ACCURACY_DROP", 100)
    network = trained_network.fold_batch_norm()
    network.head.weight.data[:, 0] += 500
    job = create_cpu_job(city, **PAPER_OPTIONS)
    assert export_best_precision(network, job, 1).header["precision"] == "float32"


def test_finetuning_reduces_int4_divergence(city, trained_network):
    job, before = create_cpu_job(city, **PAPER_OPTIONS), copy.deepcopy(trained_network.state_dict())
    finetuned, scales = finetune_quantized(trained_network, job, "int4", 150)
    assert all(
        torch.equal(before[name], tensor) for name, tensor in trained_network.state_dict().items()
    )

    def export_as(network, precision, scales=None):
        return export_network(network, job.data.locations, {}, StepRule(), precision, scales=scales)

    codes = next(job.valid_windows.iter_batches(max_windows=500)).windows
    windows = np.array(job.data.locations)[codes[(codes < len(job.data.locations)).all(axis=1)]]
    reference_data = export_as(trained_network, "float32")
    quantized, untuned = export_as(finetuned, "int4", scales), export_as(trained_network, "int4")
    untuned_divergence = compute_divergence(untuned, reference_data, windows)
    assert compute_divergence(quantized, reference_data, windows) < 0.6 * untuned_divergence
    # The file has exactly the fine-tuned weights, so only activation quantization remains.
    dequantized = export_as(finetuned, "float32")
    assert compute_divergence(quantized, dequantized, windows) < 0.1 * untuned_divergence


def assert_weights_are_bounded(arrays):
    matrices = [array.astype(int) for array in arrays.values() if array.dtype == np.int8]
    assert len(matrices) >= 4
    for weights in matrices:
        columns = np.arange(weights.shape[1])
        lanes = np.eye(len(columns), dtype=int)[columns // 16 * 2 + columns % 4 // 2]
        max_sums = np.maximum(weights.clip(min=0) @ lanes, (-weights).clip(min=0) @ lanes).max(1)
        assert max_sums.min() >= 120 and max_sums.max() <= 128


def test_finetuned_int8_weights_stay_bounded(city, trained_network, monkeypatch):
    monkeypatch.setattr("nextloc_min.training.export._RELATIVE_LEARNING_RATE", 2)
    job = create_cpu_job(city, **PAPER_OPTIONS)
    network, scales = finetune_quantized(trained_network, job, "int8", 30)
    model_data = export_network(network, job.data.locations, {}, StepRule(), "int8", scales=scales)
    assert_weights_are_bounded(model_data.arrays)


@pytest.mark.parametrize("config", [CONFIGS[1], CONFIGS[5]])
def test_int8_weights_are_bounded_and_use_their_range(config):
    is_compact, rng = isinstance(config, CompactConfig), np.random.default_rng(0)
    tables = reference.generate_transition_tables(rng, config.location_count) if is_compact else {}
    arguments = list(range(config.location_count)), tables, StepRule(), "int8"
    arrays = export_network(create_random_network(config), *arguments).arrays
    assert_weights_are_bounded(arrays)


def test_attention_gradient_equals_that_of_embedding_bag():
    rng, config = np.random.default_rng(0), DETAILED_CONFIGS[0]
    times = np.array([reference.generate_times(rng, config.window + 1) for _ in range(9)])
    times[::2, -1], rows = _kernel.NO_TIME, np.arange(9, dtype=np.int32)
    windows = rng.integers(5, size=(9, config.window), dtype=np.int32)
    batch = Batch(windows, rows, rows, rows, times[:, :-1].copy(), times[:, -1].copy())
    collator = create_collator(config, reference.generate_transition_tables(rng, 30))
    candidates = collator.collate(batch).candidates
    table = create_random_network(config).attention.compute_table()
    actual = _SumTableRows.apply(table, candidates)
    expected = torch.nn.functional.embedding_bag(candidates.attention_rows, table, mode="sum")
    weights = torch.randn(expected.shape)
    gradients = [torch.autograd.grad(sums, table, weights)[0] for sums in (actual, expected)]
    assert torch.allclose(*gradients, atol=1e-4)


def test_int4_is_rejected_for_compact():
    with pytest.raises(ValueError, match="int4 needs --preset paper"):
        parse_options({"precision": "int4"})
