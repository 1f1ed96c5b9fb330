"""Reward models, which score texts: a decoder on the engine, or any other classifier in plain transformers."""

import abc
import copy
import dataclasses
import datetime
import functools
import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from accelerate import init_empty_weights
from transformers import AutoModelForSequenceClassification, PreTrainedModel

from qlora_dist.checkpoint.format import ADAPTER_CONFIG_FILE
from qlora_dist.config.flags import is_url
from qlora_dist.config.settings import Settings
from qlora_dist.data.framing import chat_templates_to_save
from qlora_dist.data.parse.messages import Message
from qlora_dist.data.parse.values import map_leaves
from qlora_dist.data.render.prompt_format import PromptFormat
from qlora_dist.data.render.template import Templates, with_fixed_date
from qlora_dist.data.render.tokens import RenderedText, SpanTokenizer
from qlora_dist.distributed.ranks import Ranks
from qlora_dist.engine.core import EngineCore
from qlora_dist.engine.load import load_engine
from qlora_dist.engine.plan import plan_inference
from qlora_dist.engine.planner import ModelPlanner
from qlora_dist.engine.resolve import InferenceModel, open_inference_model
from qlora_dist.errors import InputError
from qlora_dist.losses.base import ExampleGroup
from qlora_dist.losses.reward import as_scored_example
from qlora_dist.memory.planner import DataLengths
from qlora_dist.memory.sizes import measure_model_sizes
from qlora_dist.models.reward_config import remote_classifier_name
from qlora_dist.models.skeleton import build_empty_model
from qlora_dist.rl.rollout import PromptRow, Rollout
from qlora_dist.runtime.logs import summarize_error

logger = logging.getLogger(__name__)

# Fixed, so that neither the layout nor the memory changes which texts share a pass, and with that the rounding.
_PASS_TOKENS = 2048
# What a token takes in one layer of a model that the planner doesn't know, in units of its width.
_WIDTHS_FOR_A_TOKEN = 24
ModelInputs = dict[str, np.ndarray]
"""One text's `input_ids` and, for an encoder, perhaps its `token_type_ids`."""
# Its tokenizer and template may need more tokens for a text than the policy's.
_TOKENS_FOR_ONE_OF_THE_POLICY = 2


class RewardTokenizer:
    """Encodes exchanges for one reward model. A special token that a text spells out stays text.

    `date` is what a template is told if no run of ours made the model.
    """

    def __init__(self, subject: InferenceModel, date: str) -> None:
        self.tokenizer = tokenizer = subject.tokenizer()
        self.run_format = PromptFormat.from_json(subject.record.prompt_format) if subject.record else None
        run = self.run_format
        templates: Templates = chat_templates_to_save(run, tokenizer) if run else tokenizer.chat_template
        template = templates.get("default") if isinstance(templates, dict) else templates
        self._template = template and with_fixed_date(
            template, datetime.date.fromisoformat(run.date if run else date)
        )
        self._reads_text_pairs = not (self._template or run) and tokenizer.sep_token is not None
        self._vocabulary = None if self._reads_text_pairs else SpanTokenizer(tokenizer)

    def encode(self, prompt: str | Sequence[Message], answer: Sequence[Message]) -> ModelInputs:
        """Encodes any answer at all, even an empty one, as the saved template renders it."""
        is_text, vocabulary = isinstance(prompt, str), self._vocabulary
        asked = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
        if vocabulary is None:
            pair = self.tokenizer(_joined(asked), _joined(answer), split_special_tokens=True, verbose=False)
            return {name: np.array(pair[name]) for name in ("input_ids", "token_type_ids") if name in pair}
        answer = map_leaves(list(answer), vocabulary.escape_json_leaf)
        if self._template and not (is_text and self.run_format and self.run_format.is_pretemplated):
            messages = [*map_leaves(asked, vocabulary.escape_json_leaf), *answer]
            text = self.tokenizer.apply_chat_template(messages, chat_template=self._template, tokenize=False)
        else:
            opening = _joined(asked).removeprefix(vocabulary.bos) if vocabulary.adds_bos else _joined(asked)
            text = vocabulary.with_bos(opening + "\n\n" * (not is_text) + _joined(answer) + vocabulary.eos)
        return {"input_ids": vocabulary.encode([RenderedText(str(text), [], [])]).ids.astype(np.int64)}


def _joined(messages: Sequence[Message]) -> str:
    return "\n\n".join(str(it.get("content") or "") for it in messages)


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


def open_reward_model(location: str, settings: Settings, ranks: Ranks) -> RewardModel:
    """Opens a run's folder, a whole model's or a hub name, for this rank alone. It computes in the policy's dtype."""
    is_adapter = is_url(location) or Path(location, ADAPTER_CONFIG_FILE).expanduser().is_file()
    adapter, whole = (location, None) if is_adapter else (None, location)
    alone = dataclasses.replace(ranks, rank=0, world_size=1, local_rank=0, on_node=1)
    try:
        with ranks.local_main_first():
            subject = open_inference_model(adapter, whole, None, settings.model.trust_remote_code)
            return RewardModel.open(subject, alone, None, settings.model.dtype)
    except InputError as error:
        raise InputError(f"--reward_funcs: {error.cause}", error.fix) from None


def longest_scored_text(model: RewardModel, longest_rollout: int) -> int:
    return min(_TOKENS_FOR_ONE_OF_THE_POLICY * longest_rollout, model.max_tokens or 2**62)


class LearnedReward:
    """A reward model among grpo's rewards. `longest_rollout` counts the policy's tokens of a prompt and completion.

    Each rank holds it whole, and scores one prompt's completions at a time, so the rewards are the same on any layout.
    """

    def __init__(
        self, location: str, settings: Settings, ranks: Ranks, date: str, longest_rollout: int
    ) -> None:
        self._ranks = ranks
        self._model = open_reward_model(location, settings, ranks)
        with ranks.local_main_first():
            self._tokenizer = RewardTokenizer(self._model.subject, date)
        self._longest = longest_scored_text(self._model, longest_rollout)
        self._is_loaded = self._has_warned_of_length = False

    @property
    def memory_bytes(self) -> int:
        return self._model.memory_bytes(self._longest, on_cpu=self._ranks.device.is_cpu)

    def check(self, row: PromptRow, rollout: Rollout) -> None:
        """Refuses a row that the model can't be shown. It needs no weights."""
        subject = f"The reward model {self._model.subject.name} can't read {row.place}"
        if row.record.prompt is None or min(row.ids) < 0:
            raise InputError(
                f"{subject}: it gets a prompt's text alone, and no token ids or images.",
                "Give prompts as text or messages, or a reward function of your own.",
            )
        try:
            self._tokenizer.encode(row.record.prompt, rollout.messages)
        except Exception as error:  # A template may raise anything.
            raise InputError(
                f"{subject}: {summarize_error(error)}", "Give prompts of the form that it was trained on."
            ) from None

    def load(self) -> None:
        """Loads the weights, the first time. All ranks call this together."""
        if self._is_loaded:
            return
        with self._ranks.local_main_first():
            self._model.subject.source.weight_files()
        # With checkpointing, a plan keeps no dequantised weights, for which the policy's plan has no room.
        layout = Settings.from_flat({"base_model": "-", "dataset": "-", "gradient_checkpointing": True})
        logger.info(f"Each rank holds the reward model {self._model.subject.name} whole.")
        self._model.load(layout, self._longest)
        self._is_loaded = True

    def score(self, row: PromptRow, group: Sequence[Rollout]) -> list[float]:
        texts = (self._tokenizer.encode(row.record.prompt or "", it.messages) for it in group)
        return self._model.score([self._within_context(it, row) for it in texts])

    def _within_context(self, text: ModelInputs, row: PromptRow) -> ModelInputs:
        """Keeps the end, which has the answer, and the first token, which an encoder scores."""
        limit = self._model.max_tokens
        if not limit or len(text["input_ids"]) <= limit:
            return text
        if not self._has_warned_of_length:
            self._has_warned_of_length = True
            logger.warning(
                f"The reward model {self._model.subject.name} reads at most {limit:,} tokens, and a completion of"
                f" {row.place} has {len(text['input_ids']):,} with its prompt. Such texts lose their start."
                "\nFix: Lower --max_length, or give a reward model with a longer context."
            )
        return {name: np.concatenate([it[:1], it[1 - limit :]]) for name, it in text.items()}
