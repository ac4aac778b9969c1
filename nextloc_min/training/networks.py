"""The paper and compact networks in PyTorch. csrc/model computes the same outputs."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from dataclasses import replace
from typing import NamedTuple, override

import torch
from torch import Tensor, nn
from torch.nn import functional

from nextloc_min import _kernel
from nextloc_min.training.attention import HEAD_COUNT, Attention
from nextloc_min.training.config import CompactConfig, NetworkConfig
from nextloc_min.training.dataset import Candidates, Inputs

_FEATURE_NAMES = _kernel.get_feature_names()  # by group: those of a candidate, and those of a step
_PAIRWISE_LOSS_WEIGHT = 5  # adds 0.1 to 0.6 points of validation accuracy
_MASKED_LOGIT = -1e4  # finite, so that a temperature can scale it
_LAYER_LABELS = {"norm": "batch norm", "head": "linear", "scorer": "copy head"}  # in the header


class RnnEncoder(nn.Module):
    """An optional embedding and stacked recurrent layers, then normalization and dropout."""

    def __init__(self, config: NetworkConfig, embedding_rows: int) -> None:
        super().__init__()
        self.config = config
        if config.embedding_width:
            self.embedding = nn.Embedding(embedding_rows, config.embedding_width)
        input_size = config.embedding_width
        for group, (_, step_features) in _FEATURE_NAMES.items():
            if group in config.feature_groups:
                input_size += len(step_features)
        rnn_class = nn.RNN if config.cell == "rnn" else nn.LSTM
        self.rnn = rnn_class(input_size, config.hidden_size, config.layer_count)
        self.norm = nn.BatchNorm1d(config.hidden_size) if config.norm == "batch" else nn.Identity()

    def get_layer_weights(self, index: int) -> tuple[Tensor, ...]:
        """Return the input weight, recurrent weight, input bias and recurrent bias."""
        names = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
        return tuple(getattr(self.rnn, f"{name}_l{index}") for name in names)

    def forward(self, inputs: Inputs) -> Tensor:
        """Return the (B, hidden) final state."""
        parts = [self.embedding(inputs.embedding_indices.T)] if self.config.embedding_width else []
        if inputs.candidates:
            parts.append(inputs.candidates.step_features.transpose(0, 1))
        sequence = torch.cat(parts, 2)  # (steps, B, inputs)
        is_lstm = self.config.cell == "lstm"
        state = self.rnn(sequence)[0][-1] if is_lstm else self._run_unrolled(sequence)
        return functional.dropout(self.norm(state.float()), self.config.dropout, self.training)

    def _run_unrolled(self, sequence: Tensor) -> Tensor:
        # Replaces nn.RNN.forward, which multiplies the zero initial state and ignores autocast.
        states: list[Tensor] = list(sequence)
        for index in range(self.config.layer_count):
            weight_ih, weight_hh, bias_ih, bias_hh = self.get_layer_weights(index)
            projected = functional.linear(torch.stack(states), weight_ih, bias_ih + bias_hh)
            first_step, *later_steps = projected.unbind()
            states = [first_step.tanh()]
            for step in later_steps:
                states.append((step + functional.linear(states[-1], weight_hh)).tanh_())
        return states[-1]


class Network(nn.Module, ABC):
    """An RNN encoder and a linear output layer. Calling it returns the mean training loss."""

    def __init__(self, config: NetworkConfig, embedding_rows: int, output_size: int) -> None:
        super().__init__()
        self.config = config
        self.encoder = RnnEncoder(config, embedding_rows)
        self.head = nn.Linear(config.hidden_size, output_size)

    @abstractmethod
    def predict(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        """Return each window's top-1 location code and log loss."""

    def get_loss_mask(self, targets: Tensor) -> Tensor:
        """Return which targets have a defined log loss. `predict` reports 0 for the others."""
        return torch.ones_like(targets, dtype=torch.bool)

    def compute_outputs(self, inputs: Inputs) -> Tensor:
        outputs: Tensor = self.head(self.encoder(inputs))
        return outputs

    def count_parameters(self) -> dict[str, int]:
        """Count the trainable parameters of each layer."""
        counts: Counter[str] = Counter()
        for name, parameter in self.named_parameters():
            layer = name.removeprefix("encoder.").split(".")[0]
            if layer == "rnn":
                layer = f"{self.config.cell} layer {int(name.rsplit('_l', 1)[1]) + 1}"
            counts[_LAYER_LABELS.get(layer, layer)] += parameter.numel() * parameter.requires_grad
        return dict(counts)

    @torch.no_grad()
    def fold_batch_norm(self) -> Network:
        """Return an inference copy with any batch norm folded into the output layer."""
        folded = create_network(self.config).to(self.head.weight.device).eval()
        folded.load_state_dict(self.state_dict())
        norm, head = folded.encoder.norm, folded.head
        if isinstance(norm, nn.BatchNorm1d):
            assert norm.running_var is not None and norm.running_mean is not None
            gain = norm.weight.double() / (norm.running_var.double() + norm.eps).sqrt()
            head.bias.add_(head.weight.double() @ (norm.bias - gain * norm.running_mean))
            head.weight.mul_(gain)
            folded.encoder.norm, folded.config = nn.Identity(), replace(self.config, norm="none")
        return folded

    def export_tensors(self) -> dict[str, Tensor]:
        """Return the weights, keyed by their names in the model file."""
        head = self.fold_batch_norm().head if self.config.norm == "batch" else self.head
        tensors: dict[str, Tensor] = {"head.weight": head.weight, "head.bias": head.bias}
        if self.config.embedding_width:
            tensors["embedding"] = self.encoder.embedding.weight
        for index in range(self.config.layer_count):
            weight_ih, weight_hh, bias_ih, bias_hh = self.encoder.get_layer_weights(index)
            tensors[f"layer{index}.input.weight"] = weight_ih
            tensors[f"layer{index}.input.bias"] = bias_ih.double() + bias_hh.double()
            tensors[f"layer{index}.recurrent.weight"] = weight_hh
        return tensors


class PaperNetwork(Network):
    """The outputs are logits over the vocabulary."""

    def __init__(self, config: NetworkConfig) -> None:
        super().__init__(config, config.location_count, config.location_count)
        if not config.embedding_size:  # a frozen embedding of the code, scaled to [-1, 1]
            scaled_codes = torch.linspace(-1, 1, config.location_count)[:, None]
            self.encoder.embedding.weight.requires_grad_(False).copy_(scaled_codes)

    def forward(self, inputs: Inputs) -> Tensor:
        """Every target must be in the vocabulary."""
        return functional.cross_entropy(self.compute_outputs(inputs).float(), inputs.targets)

    @override
    def get_loss_mask(self, targets: Tensor) -> Tensor:
        return targets < self.config.location_count

    @override
    @torch.no_grad()
    def predict(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        logits = self.compute_outputs(inputs).float()
        targets = inputs.targets.masked_fill(~self.get_loss_mask(inputs.targets), -1)
        losses = functional.cross_entropy(logits, targets, ignore_index=-1, reduction="none")
        return logits.argmax(1), losses


class Mixture(NamedTuple):
    """The copy head's components: a new location, any known location, then each candidate."""

    logits: Tensor  # (B, 2 + max_candidates)
    target_log_probs: Tensor  # (B, 2 + max_candidates) log P(target | component)

    def compute_log_loss(self) -> Tensor:
        return self.logits.logsumexp(1) - (self.logits + self.target_log_probs).logsumexp(1)

    def compute_top2_pairwise_loss(self) -> Tensor:
        """The log loss between the top two candidates, weighted by their probability ratio."""
        candidate_logits = functional.pad(self.logits[:, 2:], (0, 1), value=_MASKED_LOGIT)
        top_logits, columns = candidate_logits.topk(2)
        is_target = functional.pad(self.target_log_probs[:, 2:] == 0, (0, 1)).gather(1, columns)
        ratio = (top_logits[:, 1] - top_logits[:, 0]).detach().exp()
        return -ratio * (top_logits.log_softmax(1) * is_target).sum(1)


def _clamped_log(probabilities: Tensor) -> Tensor:
    return probabilities.log().clamp(min=_MASKED_LOGIT)


class CompactNetwork(Network):
    """The outputs parameterize a small scorer, which is applied to each candidate location."""

    config: CompactConfig

    def __init__(self, config: CompactConfig) -> None:
        offsets = _kernel.CopyHeadLayout(config.embedding_size, config.scorer_size)
        # The last embedding row represents any unknown location.
        super().__init__(config, config.location_count + 1, offsets.size)
        self.output_offsets = offsets
        feature_counts = {group: len(names) for group, (names, _) in _FEATURE_NAMES.items()}
        input_sizes = {
            "candidates": feature_counts["window"] + feature_counts["transitions"],
            "ages": config.age_count,
        }
        for group in ("geography", "fixes"):
            if group in config.feature_groups:
                input_sizes[group] = feature_counts[group]
        if config.has_times:
            self.attention = Attention()
            input_sizes |= dict.fromkeys(_kernel.ATTENTION_MODES, 2 * HEAD_COUNT)
        # Zero initialization leaves no weight on a feature that is absent from the training data,
        # such as transitions when there are only two people.
        self.scorer = nn.ParameterDict(
            {name: torch.zeros(config.scorer_size, size) for name, size in input_sizes.items()}
        )
        with torch.no_grad():
            self.scorer["candidates"][:, : feature_counts["window"]].uniform_(-0.2, 0.2)
            self.head.bias[offsets.scorer_weights : offsets.prior_mass].normal_(0, 0.3)
            if config.embedding_size:
                self.encoder.embedding.weight.mul_(0.1)

    def forward(self, inputs: Inputs) -> Tensor:
        mixture = self.compute_mixture(inputs)
        log_loss = mixture.compute_log_loss()
        return (log_loss + _PAIRWISE_LOSS_WEIGHT * mixture.compute_top2_pairwise_loss()).mean()

    def _score_candidates(self, candidates: Candidates, outputs: Tensor) -> Tensor:
        """Return (C,) logits."""
        offsets, scorer = self.output_offsets, self.scorer

        def gather_outputs(start: int, stop: int) -> Tensor:
            return outputs[:, start:stop].index_select(0, candidates.window_indices)

        hidden = gather_outputs(offsets.scorer_bias, offsets.scorer_weights)
        for name, features in candidates.features.items():
            hidden = hidden.addmm_(features, scorer[name].T)
        visited_hidden = candidates.ages @ scorer["ages"].T
        if self.config.has_times:
            attended = self.attention(candidates, len(outputs))
            mode_masks = ~candidates.has_query_time, candidates.has_query_time
            for mode, mask in zip(_kernel.ATTENTION_MODES, mode_masks, strict=True):
                visited_hidden = visited_hidden.addmm_(attended * mask[:, None], scorer[mode].T)
        hidden = hidden.index_add_(0, candidates.visited_indices, visited_hidden).relu_()
        logits = (hidden * gather_outputs(offsets.scorer_weights, offsets.prior_mass)).sum(1)
        if candidates.embedding_indices is not None:
            query = gather_outputs(offsets.query, offsets.scorer_bias)
            keys = self.encoder.embedding.weight.index_select(0, candidates.embedding_indices)
            logits = logits + (keys * query).sum(1)
        return logits

    def compute_mixture(self, inputs: Inputs) -> Mixture:
        candidates, offsets = inputs.candidates, self.output_offsets
        assert candidates is not None
        outputs = self.compute_outputs(inputs)
        masked = outputs.new_full((len(outputs), candidates.max_per_window), _MASKED_LOGIT)
        has_vocabulary = self.config.location_count > 0
        any_known_logit = outputs[:, offsets.prior_mass, None] if has_vocabulary else masked[:, :1]
        indices = candidates.window_indices, candidates.columns
        candidate_logits = masked.index_put(indices, self._score_candidates(candidates, outputs))
        logits = [outputs[:, offsets.novel_location, None], any_known_logit, candidate_logits]

        is_other = candidates.codes != inputs.targets[candidates.window_indices]
        candidate_log_probs = masked.index_put(indices, _MASKED_LOGIT * is_other.float())
        is_new = (candidates.target_priors == 0) & (candidate_log_probs.amax(1) < 0)
        target_log_probs = [
            _MASKED_LOGIT * (~is_new[:, None]).float(),
            _clamped_log(candidates.target_priors)[:, None],
            candidate_log_probs,
        ]
        return Mixture(torch.cat(logits, 1), torch.cat(target_log_probs, 1))

    @override
    @torch.no_grad()
    def predict(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        candidates, mixture = inputs.candidates, self.compute_mixture(inputs)
        assert candidates is not None
        # The top-1 location is either a candidate or the location with the highest prior.
        codes = torch.full_like(mixture.logits, self.config.location_count, dtype=torch.long)
        priors, copy_logits = torch.zeros_like(mixture.logits), mixture.logits.clone()
        indices = candidates.window_indices, 2 + candidates.columns
        codes[indices], priors[indices] = candidates.codes, candidates.priors
        codes[:, 1], priors[:, 1] = candidates.max_prior
        copy_logits[:, :2] = _MASKED_LOGIT
        total_logits = copy_logits.logaddexp(mixture.logits[:, 1:2] + _clamped_log(priors))
        top_codes = codes.gather(1, total_logits.argmax(1, keepdim=True))[:, 0]
        return top_codes, mixture.compute_log_loss()

    @override
    def export_tensors(self) -> dict[str, Tensor]:
        tensors, scorer = super().export_tensors(), dict(self.scorer.items())
        tensors["scorer.weight"] = scorer.pop("candidates")
        tensors["ages"] = scorer.pop("ages").T
        tensors |= {f"scorer.{name}.weight": weight for name, weight in scorer.items()}
        if self.config.has_times:
            modes = _kernel.ATTENTION_MODES
            tables = self.attention.compute_table().chunk(len(modes))
            for mode, table in zip(modes, tables, strict=True):
                tensors[f"attention.{mode}"] = table
        return tensors


def create_network(config: NetworkConfig) -> Network:
    return CompactNetwork(config) if isinstance(config, CompactConfig) else PaperNetwork(config)


def count_parameters(config: NetworkConfig) -> int:
    """Count the trainable parameters without allocating them."""
    with torch.device("meta"):
        return sum(create_network(config).count_parameters().values())
