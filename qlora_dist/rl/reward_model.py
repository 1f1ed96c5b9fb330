"""A reward model that scores texts: a decoder on the engine, or any other classifier in plain transformers."""

import abc
import copy
import dataclasses
import functools
import logging
from collections.abc import Sequence

import torch
from accelerate import init_empty_weights
from transformers import AutoModelForSequenceClassification, PreTrainedModel

from qlora_dist.config.settings import Settings
from qlora_dist.distributed.ranks import Ranks
from qlora_dist.engine.core import EngineCore
from qlora_dist.engine.load import load_engine
from qlora_dist.engine.plan import plan_inference
from qlora_dist.engine.planner import ModelPlanner
from qlora_dist.engine.resolve import InferenceModel
from qlora_dist.errors import InputError
from qlora_dist.losses.base import ExampleGroup
from qlora_dist.losses.reward import as_scored_example
from qlora_dist.memory.planner import DataLengths
from qlora_dist.memory.sizes import measure_model_sizes
from qlora_dist.models.reward_config import remote_classifier_name
from qlora_dist.models.skeleton import build_empty_model
from qlora_dist.rl.reward_text import ModelInputs

logger = logging.getLogger(__name__)

# Fixed, so that neither the layout nor the memory changes which texts share a pass, and with that the rounding.
_PASS_TOKENS = 2048
# What a token takes in one layer of a model that the planner doesn't know, in units of its width.
_WIDTHS_FOR_A_TOKEN = 24


class RewardModel(abc.ABC):
    """A reward model that has passed its checks, and holds no weights until `load`.

    All of `ranks` call each method together, and get the same result.
    """

    def __init__(self, subject: InferenceModel, ranks: Ranks, quantization: str, dtype: str) -> None:
        self.subject, self._ranks = subject, ranks
        self._planner = ModelPlanner.for_inference(subject, ranks, quantization, dtype)

    @staticmethod
    def open(subject: InferenceModel, ranks: Ranks, quantization: str | None, dtype: str) -> "RewardModel":
        """Refuses what is no reward model, and code that wasn't asked for."""
        source = subject.source
        if not subject.is_reward_model:
            raise InputError(
                f"{subject.name} is no reward model: it has no head that scores a text.",
                "Give the folder of a `reward` run, or a model that AutoModelForSequenceClassification loads.",
            )
        has_own_code = remote_classifier_name(source.config)
        if has_own_code and not source.settings.trust_remote_code:
            raise InputError(
                f"{subject.name} comes with its own Python code.",
                "Read that code, and if you trust it, add --trust_remote_code true.",
            )
        if not any(
            name.endswith((".safetensors", ".safetensors.index.json")) for name in source.file_names()
        ):
            source.weight_files()  # It says what is lacking.
        is_for_engine = subject.adapter or (not has_own_code and _is_plain_decoder(subject))
        kind = _EngineRewardModel if is_for_engine else _TransformersRewardModel
        return kind(subject, ranks, quantization or subject.quantization, dtype)

    @property
    def max_tokens(self) -> int | None:
        return self.subject.source.context_length

    @property
    def precision(self) -> tuple[str, str]:
        """The quantisation and the compute dtype, as they were resolved."""
        return self._planner.source.settings.quantization, self._planner.source.settings.dtype

    @abc.abstractmethod
    def memory_bytes(self, longest: int, *, on_cpu: bool) -> int:
        """Estimates what the whole model takes while it scores texts of up to `longest` tokens."""

    @abc.abstractmethod
    def load(self, layout: Settings, longest: int) -> None:
        """Loads the weights, spread over the ranks as `layout` says."""

    @abc.abstractmethod
    def score(self, texts: Sequence[ModelInputs]) -> list[float]:
        """Returns each text's reward."""

    @abc.abstractmethod
    def close(self) -> None:
        """Lets go of the weights."""


def _is_plain_decoder(subject: InferenceModel) -> bool:
    try:
        build_empty_model(subject.source.config, torch.float32)
    except InputError as refusal:
        logger.info(f"{refusal.cause} So plain transformers runs {subject.name}, one text at a time.")
        return False
    return True


class _EngineRewardModel(RewardModel):
    """Quantised as it was trained. What its texts start with is computed once."""

    _engine: EngineCore

    def memory_bytes(self, longest: int, *, on_cpu: bool) -> int:
        sizes = measure_model_sizes(self._planner.build(loadable=False, kernels=frozenset()), on_cpu=on_cpu)
        weights = sum(unit.base_bytes + unit.scale_bytes + 4 * unit.trainable for unit in sizes.units)
        for_a_token = max(block.kept + block.working + block.stream for block in sizes.tokens)
        dense = max(sizes.dense_layer_bytes, sizes.dense_expert_bytes)
        return weights + dense + max(longest, _PASS_TOKENS) * for_a_token

    def load(self, layout: Settings, longest: int) -> None:
        plan = plan_inference(layout, self._planner, self._planner.build(), DataLengths(longest, longest))
        limit = dataclasses.replace(plan.step.limit, tokens=_PASS_TOKENS)
        plan.step = dataclasses.replace(plan.step, limit=limit)
        self._engine, self._pad_token_id = load_engine(plan), self.subject.pad_token_id

    def score(self, texts: Sequence[ModelInputs]) -> list[float]:
        examples = (as_scored_example(it["input_ids"], self._pad_token_id) for it in texts)
        groups = [ExampleGroup((place,), (example,)) for place, example in enumerate(examples)]
        return [it.item() for it in self._engine.log_probs(groups, self._ranks.watchdog.tick)]

    def close(self) -> None:
        self._engine.close()
        del self._engine


class _TransformersRewardModel(RewardModel):
    """An encoder, or a model with code of its own. Each rank holds it whole, and no text is padded."""

    _model: PreTrainedModel

    def __init__(self, subject: InferenceModel, ranks: Ranks, quantization: str, dtype: str) -> None:
        if quantization != subject.quantization:
            raise InputError(f"{subject.name} runs as it is published.", "Remove --quantization.")
        super().__init__(subject, ranks, quantization, dtype)
        self._dtype = getattr(torch, self.precision[1])

    @functools.cached_property
    def max_tokens(self) -> int | None:
        """RoBERTa's positions start at 2, which only its tokenizer knows."""
        return min(super().max_tokens or 2**62, self.subject.tokenizer().model_max_length)

    def memory_bytes(self, longest: int, *, on_cpu: bool) -> int:
        config = self.subject.source.config
        with init_empty_weights():
            model = AutoModelForSequenceClassification.from_config(
                copy.deepcopy(config), trust_remote_code=self.subject.source.settings.trust_remote_code
            )
        working = longest * _WIDTHS_FOR_A_TOKEN * config.get_text_config().hidden_size
        return (model.num_parameters() + working) * self._dtype.itemsize

    def load(self, layout: Settings, longest: int) -> None:
        source = self.subject.source
        with self._ranks.local_main_first():
            source.weight_files()
            self._model, found = AutoModelForSequenceClassification.from_pretrained(
                **source.from_pretrained_kwargs,
                dtype=self._dtype,
                use_safetensors=True,
                output_loading_info=True,
            )
        if missing := sorted(found["missing_keys"]):
            raise InputError(
                f"The weight files of {self.subject.name} lack {missing[0]}, so its rewards would be random.",
                "Give a whole reward model.",
            )
        self._model.to(self._ranks.device.torch).eval()

    @torch.no_grad()
    def score(self, texts: Sequence[ModelInputs]) -> list[float]:
        ranks, own = self._ranks, {}
        for place in range(ranks.rank, len(texts), ranks.world_size):
            ranks.watchdog.tick()
            inputs = {
                name: torch.tensor(it[None]).to(ranks.device.torch) for name, it in texts[place].items()
            }
            output = self._model(**inputs, attention_mask=torch.ones_like(inputs["input_ids"]))
            own[place] = output.logits.flatten()[0].item()
        found = {place: it for theirs in ranks.gather(own) for place, it in theirs.items()}
        return [found[place] for place in range(len(texts))]

    def close(self) -> None:
        del self._model
