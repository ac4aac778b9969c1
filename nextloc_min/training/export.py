"""Quantizes a network per row, and selects a width and a precision that stay accurate."""

from __future__ import annotations

import logging
from dataclasses import asdict
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import parametrize

from nextloc_min import _kernel, _modelfile
from nextloc_min._ids import Location
from nextloc_min._modelfile import ModelData
from nextloc_min.data.paths import Coordinates, concatenate_chunks
from nextloc_min.data.windows import Windows
from nextloc_min.errors import DataError
from nextloc_min.evaluation.metrics import compute_accuracy, is_in_top_k
from nextloc_min.evaluation.report import ModelScores
from nextloc_min.evaluation.scoring import score_batch
from nextloc_min.model import Model
from nextloc_min.schema.step_rule import StepRule
from nextloc_min.training.config import Arrays, NetworkConfig, TrainingPlan
from nextloc_min.training.dataset import BatchSampler
from nextloc_min.training.devices import REDUCE_SIZE_HINT
from nextloc_min.training.distillation import Teacher
from nextloc_min.training.dwell_head import fit_dwell_head
from nextloc_min.training.job import TrainingJob
from nextloc_min.training.networks import Network, PaperNetwork, count_parameters
from nextloc_min.training.step import AdamW, create_linear_scheduler, should_use_bfloat16

logger = logging.getLogger(__name__)

type Scales = dict[str, Tensor]  # (rows, 1), keyed by the matrix's name in the model file

MAX_ACCURACY_DROP = 0.3  # percentage points
MAX_LOG_LOSS_INCREASE = 0.02  # equivalent to a 2% lower target probability
_MAX_SCORED_WINDOWS = 100_000  # for comparing precisions
# Not from the tensor specs: the kernel rejects a header whose tensors exceed the size limit.
_BYTES_PER_WEIGHT = {"int4": 0.5, "int8": 1, "float32": 4}
_INTEGER_RANGES = {"int8": (-127, 127), "int4": (-8, 7)}

# A smaller network fits a core's cache in int8, where int4 takes 2 to 13% longer for one window.
_MIN_INT4_PARAMETERS = 200_000

# Fine-tuning hyperparameters, selected on real validation data.
_MAX_FINETUNE_ITERATIONS = 1000
_MAX_FINETUNE_BATCH_SIZE = 512
_WARMUP_ITERATIONS = 10
_RELATIVE_LEARNING_RATE = 0.04  # times the smallest of the matrices' median scales


def _fits_model_file(config: NetworkConfig, precision: str) -> bool:
    return _BYTES_PER_WEIGHT[precision] * count_parameters(config) <= _kernel.MAX_MODEL_BYTES


def check_model_size(plan: TrainingPlan) -> None:
    config, precision = plan.config, plan.options.precision or "float32"
    if not _fits_model_file(config, precision):
        raise DataError(
            f"{count_parameters(config):,} parameters in {precision} exceed the model size limit "
            f"of {_kernel.MAX_MODEL_BYTES / 1e9} GB; {REDUCE_SIZE_HINT}"
        )


@torch.no_grad()
def _quantize_weights(weights: Tensor, scales: Tensor, precision: str) -> Tensor:
    return (weights / scales).round_().clamp_(*_INTEGER_RANGES[precision])


@torch.no_grad()
def _compute_row_scales(weights: Tensor, precision: str) -> Tensor:
    """Return (rows, 1) scales. For int4, clipping a row's outliers reduces its total error."""
    if precision == "int8":
        # Bound each lane's sums, as csrc/math/kernels.h defines for its fastest AVX2 path.
        block_size = _kernel.BOUNDED_BLOCK_SIZE
        padded = functional.pad(weights, (0, -weights.shape[1] % block_size))
        lanes = padded.view(len(weights), -1, block_size // 4, 2, 2)
        sums = torch.cat([lanes, -lanes], 1).relu().sum((2, 4)).flatten(1)
        max_sum = _kernel.MAX_LANE_SUM - block_size // 4  # rounding adds up to 0.5 per weight
        return sums.amax(1, keepdim=True).clamp(min=1e-20) / max_sum
    max_magnitudes = weights.abs().amax(1, keepdim=True).clamp(min=1e-20)
    max_scales = max_magnitudes / _INTEGER_RANGES[precision][1]
    factors = torch.linspace(0.4, 1, 13).tolist()
    candidates = torch.stack([factor * max_scales for factor in factors])
    errors = [
        (scales * _quantize_weights(weights, scales, precision) - weights).norm(dim=1, keepdim=True)
        for scales in candidates
    ]
    return candidates.gather(0, torch.stack(errors).argmin(0, keepdim=True))[0]


class _FakeQuantize(nn.Module):
    """Quantizes and dequantizes a matrix, with a straight-through gradient."""

    def __init__(self, weights: Tensor, precision: str) -> None:
        super().__init__()
        self.scales, self._precision = _compute_row_scales(weights, precision), precision

    def forward(self, weights: Tensor) -> Tensor:
        if self._precision == "int8":  # fixed scales would let a lane's sum exceed its bound
            self.scales = _compute_row_scales(weights, "int8")
        dequantized = self.scales * _quantize_weights(weights, self.scales, self._precision)
        return weights + (dequantized - weights.detach())


def finetune_quantized(
    network: Network, job: TrainingJob, precision: str, max_iterations: int
) -> tuple[Network, Scales]:
    """Distill a paper network into a quantized copy, and return the copy and its scales.

    Training on the true targets instead overfits: on taxi trips, it increased the log loss by
    0.056, and distillation by 0.009.
    """
    teacher, student = Teacher(network, job), network.fold_batch_norm()
    matrices: dict[str, tuple[nn.Module, str]] = {"head.weight": (student.head, "weight")}
    for index in range(student.config.layer_count):
        matrices[f"layer{index}.recurrent.weight"] = student.encoder.rnn, f"weight_hh_l{index}"
        if index > 0:  # the first layer's input is unbounded, so it stays in float32
            matrices[f"layer{index}.input.weight"] = student.encoder.rnn, f"weight_ih_l{index}"
    quantizers = {}
    for name, (module, attribute) in matrices.items():
        quantizers[name] = _FakeQuantize(getattr(module, attribute), precision)
        parametrize.register_parametrization(module, attribute, quantizers[name])

    min_median_scale = min(quantizer.scales.median().item() for quantizer in quantizers.values())
    parameters = [parameter for parameter in student.parameters() if parameter.requires_grad]
    learning_rate = _RELATIVE_LEARNING_RATE * min_median_scale
    optimizer = AdamW(parameters, learning_rate, weight_decay=0, fused=True)
    iterations = min(max_iterations, _MAX_FINETUNE_ITERATIONS)
    scheduler = create_linear_scheduler(optimizer, iterations, _WARMUP_ITERATIONS)
    batch_size = min(_MAX_FINETUNE_BATCH_SIZE, job.plan.schedule.batch_size)
    sampler = BatchSampler(job.collator, job.train_windows, batch_size, job.plan.options.seed)
    uses_bfloat16 = should_use_bfloat16(job)
    for iteration in range(iterations):
        with torch.autocast(job.device.type, torch.bfloat16, enabled=uses_bfloat16):
            loss = teacher.compute_loss(student, sampler.fetch_inputs(iteration))
        optimizer.zero_grad()
        torch.autograd.backward(loss)
        optimizer.step()
        scheduler.step()
    for module, attribute in matrices.values():
        parametrize.remove_parametrizations(module, attribute)
    return student, {name: quantizer.scales for name, quantizer in quantizers.items()}


def export_network(
    network: Network,
    locations: list[Location],
    tables: Arrays,
    rule: StepRule,
    precision: str,
    positions: Coordinates | None = None,
    dwell_tensors: Arrays | None = None,
    scales: Scales | None = None,
) -> ModelData:
    """`scales` are those of `finetune_quantized`; by default they are computed from the weights."""
    header = network.config.create_header(tables, rule, precision)
    header["parameters"] = network.count_parameters()
    arrays: Arrays = {
        name: tensor.detach().cpu().double().numpy()
        for name, tensor in network.export_tensors().items()
    }
    if tables:
        header["parameters"]["table entries"] = header["table_entries"]
        arrays |= {f"tables.{name}": array for name, array in tables.items()}
    if dwell_tensors:
        header["heads"].append("stay")
        header["parameters"]["stay head"] = sum(array.size for array in dwell_tensors.values())
        arrays |= dwell_tensors
    if positions is not None:
        arrays["positions"] = positions
    specs = _modelfile.get_tensor_specs(header)
    for scale_name in (name for name in specs if name.endswith(".scale")):
        weight_name = scale_name.removesuffix("scale") + "weight"
        weights = torch.from_numpy(arrays[weight_name])
        row_scales = (
            scales[weight_name].cpu() if scales else _compute_row_scales(weights, precision)
        )
        integers = _quantize_weights(weights, row_scales, precision).numpy()
        arrays[weight_name] = _modelfile.pack_integer_weights(integers, precision)
        arrays[scale_name] = row_scales[:, 0].numpy()
    arrays = {name: np.ascontiguousarray(arrays[name], dtype) for name, (dtype, _) in specs.items()}
    return ModelData(header, locations, arrays)


def score_windows(model_data: ModelData, windows: Windows, max_windows: int) -> ModelScores:
    model = Model(model_data, torch.get_num_threads())
    batches = [score_batch(model, batch) for batch in windows.iter_batches(max_windows=max_windows)]
    return ModelScores(*concatenate_chunks(batches))


class _ExportCost:
    """The difference from the float32 `reference`, on the windows that the model accepts."""

    def __init__(self, model_data: ModelData, windows: Windows, reference: ModelScores) -> None:
        scores = score_windows(model_data, windows, _MAX_SCORED_WINDOWS)
        is_accepted = reference.top_codes >= 0
        self.window_count, self.accuracy = int(is_accepted.sum()), compute_accuracy(scores.ranks)
        extra_errors = is_in_top_k(reference.ranks, 1).astype(int) - is_in_top_k(scores.ranks, 1)
        self.accuracy_drop = 100 * int(extra_errors.sum()) / max(self.window_count, 1)
        # The paper preset assigns probability 0 to a target outside its vocabulary.
        has_loss = is_accepted & (reference.target_probabilities > 0)
        log_probs = np.log(scores.target_probabilities[has_loss].clip(min=1e-38))
        increases = np.log(reference.target_probabilities[has_loss]) - log_probs
        self.log_loss_increase = float(increases.sum(dtype=float)) / max(len(increases), 1)
        self.is_acceptable = (
            self.window_count > 0
            and self.accuracy_drop <= MAX_ACCURACY_DROP
            and self.log_loss_increase <= MAX_LOG_LOSS_INCREASE
        )

    def __str__(self) -> str:
        # Adding 0 converts -0.0 to 0.0.
        accuracy, log_loss = round(self.accuracy_drop, 2) + 0, round(self.log_loss_increase, 3) + 0
        return f"costs {accuracy:.2f} points of accuracy and {log_loss:.3f} of log loss"


def _summarize_network(model_data: ModelData, accuracy: float) -> dict[str, Any]:
    return {
        "hidden": model_data.header["hidden"],
        "precision": model_data.header["precision"],
        "parameters": sum(model_data.header["parameters"].values()),
        "weight_bytes": sum(array.nbytes for array in model_data.arrays.values()),
        "accuracy": accuracy,
    }


class Exporter:
    """Exports a trained network or its students, and compares each with that network in float32."""

    def __init__(self, network: Network, job: TrainingJob) -> None:
        self._network, self._job, self._dwell_tensors = network, job, fit_dwell_head(job)
        self._requested = job.plan.options.precision

    def _export_as(
        self, network: Network, precision: str, scales: Scales | None = None
    ) -> ModelData:
        job, dataset = self._job, self._job.data.split.train.dataset
        arguments = job.data.locations, job.tables, dataset.rule, precision, job.positions
        model_data = export_network(network, *arguments, self._dwell_tensors, scales)
        model_data.header["conventions"] = asdict(dataset.schema)
        return model_data

    @cached_property
    def _reference(self) -> ModelScores:
        model_data = self._export_as(self._network, "float32")
        return score_windows(model_data, self._job.valid_windows, _MAX_SCORED_WINDOWS)

    def _measure_cost(self, model_data: ModelData) -> _ExportCost:
        return _ExportCost(model_data, self._job.valid_windows, self._reference)

    def _select_precision(
        self, network: Network, max_finetune_iterations: int
    ) -> tuple[ModelData, _ExportCost]:
        """Return the requested or first acceptable precision, else float32, and the last cost."""
        requested, summaries = self._requested, []
        precisions = network.config.quantized_precisions
        if count_parameters(network.config) < _MIN_INT4_PARAMETERS:
            precisions = ("int8",)
        for precision in [requested] if requested else precisions:
            selected, label = self._export_as(network, precision), precision
            cost = self._measure_cost(selected)
            if cost.window_count and not cost.is_acceptable and isinstance(network, PaperNetwork):
                logger.info("Quantization to %s %s; fine-tuning.", precision, cost)
                arguments = self._job, precision, max_finetune_iterations
                student, scales = finetune_quantized(network, *arguments)
                finetuned = self._export_as(student, precision, scales)
                finetuned.header["parameters"] = selected.header["parameters"]  # with batch norm
                new_cost = self._measure_cost(finetuned)
                if new_cost.is_acceptable or new_cost.log_loss_increase < cost.log_loss_increase:
                    selected, cost, label = finetuned, new_cost, f"fine-tuned {precision}"
            summaries.append(f"{label} {cost}")
            if requested or cost.is_acceptable:
                break
        else:
            selected = self._export_as(network, "float32")
        selected.header["notes"].append(
            f"exported in {selected.header['precision']}: on validation data, "
            f"{'; '.join(summaries)} (the default limits are {MAX_ACCURACY_DROP} and "
            f"{MAX_LOG_LOSS_INCREASE})"
        )
        return selected, cost

    def export_full_width(self, max_finetune_iterations: int) -> ModelData:
        requested, network = self._requested, self._network
        if requested == "float32" or (requested and not self.has_reference):
            return self._export_as(network, requested)
        return self._select_precision(network, max_finetune_iterations)[0]

    @property
    def has_reference(self) -> bool:
        """Whether the kernel can run the trained network in float32."""
        return _fits_model_file(self._network.config, "float32")

    def export_student(self, student: Network, max_finetune_iterations: int) -> ModelData | None:
        """Return None unless the width and the quantization together are acceptable."""
        cost = self._measure_cost(self._export_as(student, "float32"))
        logger.info("A width of %d %s.", student.config.hidden_size, cost)
        if not cost.is_acceptable:
            return None
        model_data, cost = self._select_precision(student, max_finetune_iterations)
        trained = self._export_as(self._network, "float32")
        model_data.header["distillation"] = {
            "trained": _summarize_network(trained, compute_accuracy(self._reference.ranks)),
            "exported": _summarize_network(model_data, cost.accuracy),
        }
        return model_data if cost.is_acceptable else None
