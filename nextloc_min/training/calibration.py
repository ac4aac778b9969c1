"""Probability calibration of a compact network on the validation data."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from nextloc_min.data.windows import Windows
from nextloc_min.training.dataset import BatchCollator
from nextloc_min.training.networks import CompactNetwork, Mixture
from nextloc_min.training.trainer import MAX_VALIDATION_WINDOWS, evaluate_network

_L2_PENALTY = 20.0  # limits the adjustment when there are few validation windows


@torch.no_grad()
def _shrink_embedding(network: CompactNetwork, collator: BatchCollator, windows: Windows) -> None:
    """Interpolate each embedding toward the unknown location's while the loss decreases.

    The embedding of a location with few regular visitors overfits to those visitors.
    """
    weight = network.encoder.embedding.weight
    trained_weight, losses = weight.clone(), {}

    def apply_factor(factor: float) -> None:
        weight.copy_(trained_weight[-1].lerp(trained_weight, factor).half())  # stored as float16

    for factor in (1.0, 0.75, 0.5, 0.25, 0.0):
        apply_factor(factor)
        losses[factor] = evaluate_network(network, collator, windows, MAX_VALIDATION_WINDOWS).loss
        if losses[factor] > min(losses.values()):
            break
    apply_factor(min(losses, key=losses.__getitem__))


def calibrate_network(network: CompactNetwork, collator: BatchCollator, windows: Windows) -> None:
    """Fit a temperature and two logit biases, and fold them into the output layer."""
    if network.config.embedding_size:
        _shrink_embedding(network, collator, windows)
    if network.config.has_times:
        network.attention.round_to_float16()
    with torch.no_grad():
        batches = collator.iter_evaluation_batches(windows, MAX_VALIDATION_WINDOWS, masked=True)
        mixtures = [network.compute_mixture(inputs) for inputs, _ in batches]
    window_count = sum(len(mixture.logits) for mixture in mixtures)
    # The log inverse temperature, then the biases of "new location" and "any known location".
    parameters = torch.zeros(3, device=collator.device, requires_grad=True)
    optimizer = torch.optim.LBFGS([parameters], max_iter=10, line_search_fn="strong_wolfe")

    def compute_loss() -> Tensor:
        optimizer.zero_grad()
        total = _L2_PENALTY * parameters.square().sum()
        for logits, target_log_probs in mixtures:
            biases = functional.pad(parameters[1:], (0, logits.shape[1] - 2))
            calibrated = Mixture(logits * parameters[0].exp() + biases, target_log_probs)
            total = total + calibrated.compute_log_loss().sum()
        torch.autograd.backward(total / window_count)
        return total / window_count

    optimizer.step(compute_loss)  # type: ignore[no-untyped-call]
    with torch.no_grad():
        log_scale, new_location_bias, any_known_bias = parameters
        offsets, head = network.output_offsets, network.head
        # The logits are linear in every output except the scorer's bias.
        query_rows = slice(offsets.query, offsets.scorer_bias)
        for rows in (query_rows, slice(offsets.scorer_weights, None)):
            head.weight[rows] *= log_scale.exp()
            head.bias[rows] *= log_scale.exp()
        head.bias[offsets.novel_location] += new_location_bias
        head.bias[offsets.prior_mass] += any_known_bias
