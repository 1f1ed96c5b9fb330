"""The prompts that the file is checked on, and what the trained model makes of them."""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

import yaml
from torch import Tensor

from qlora_dist.config.data import DataSettings, Sources, parse_sources
from qlora_dist.config.parsing.parser import settings_from_keywords
from qlora_dist.data.read.sources import is_local
from qlora_dist.data.render.prompt_format import Formatter, Prompt
from qlora_dist.data.rows.values import BadRow
from qlora_dist.data.source_formats import read_formatted_prompts
from qlora_dist.errors import InputError
from qlora_dist.export.gguf.template import ServedTemplate
from qlora_dist.objectives.sft import SupervisedFineTuning
from qlora_dist.planning.choose import Lengths
from qlora_dist.planning.step_plan import plan_step
from qlora_dist.step.design import ModelDesigner
from qlora_dist.step.loading import load_engine

logger = logging.getLogger(__name__)

MOST_NEW_TOKENS = 256
_PROMPTS = 8
_ROWS_READ = 64
_COMPARED_TOKENS = 24
_WITHOUT_DATA = (
    "What can you help me with?",
    "Name three rivers.",
    "What is 12 x 7?",
    "My order hasn't arrived.",
)


@dataclass
class Trial:
    messages: list[dict[str, str]]
    """What a client sends."""
    text: str
    prompt: list[int]
    answer: list[int] = field(default_factory=list)
    """The trained model's, with its stop token if it reached one."""
    trained: list[Tensor] = field(default_factory=list)
    """Before each of the answer's first tokens, the probabilities [vocabulary]."""
    untrained: list[Tensor] = field(default_factory=list)
    """The same without the adapter."""


def choose_trials(
    dataset: Sources | None, folder: Path, formatter: Formatter, template: ServedTemplate
) -> list[Trial]:
    """The shortest of the first rows. Those with tools are left out, since each server has its own way with them."""
    prompts: list[Prompt] = []
    if dataset is not None:
        prompts = _read(DataSettings(dataset=dataset), formatter)
    elif own := _data_of_run(folder):
        with contextlib.suppress(InputError):
            prompts = _read(own, formatter)
    trials = list(_trials(prompts, formatter, template))
    if not trials:
        logger.warning(
            "No rows like the run's are at hand, so the check uses general prompts, on which the fine-tune may not"
            " show.\nFix: Give some as --dataset."
        )
        trials = list(_trials(_WITHOUT_DATA, formatter, template))
    if not trials:
        raise InputError("The run's format needs rows to fill it.", "Give some as --dataset.")
    return sorted({it.text: it for it in trials}.values(), key=lambda it: len(it.prompt))[:_PROMPTS]


def _data_of_run(folder: Path) -> DataSettings | None:
    """A checkpoint and best/ lie inside their run's folder."""
    for path in (it / "run_config.yaml" for it in (folder, folder.absolute().parent)):
        with contextlib.suppress(OSError, InputError, yaml.YAMLError, KeyError):
            stored = yaml.safe_load(path.read_bytes())
            sources = stored["eval_dataset"] or stored["dataset"]
            if all(map(is_local, parse_sources(sources, "dataset"))):
                return DataSettings(dataset=sources, encoding=stored["encoding"])
    return None


def _read(settings: DataSettings, formatter: Formatter) -> list[Prompt]:
    return [it.prompt for _, it in islice(read_formatted_prompts(settings, [formatter.format]), _ROWS_READ)]


def _trials(prompts: Sequence[Prompt], formatter: Formatter, template: ServedTemplate) -> Iterator[Trial]:
    for prompt in prompts:
        with contextlib.suppress(BadRow):
            if (messages := formatter.plain_messages(prompt, is_chat=template.is_chat)) is None:
                continue
            if not template.takes_whole_prompts:
                prompt = messages if template.is_chat else messages[-1]["content"]
            marked = formatter.prompt_text(prompt)
            if template.takes_whole_prompts:
                messages = [{"role": "user", "content": marked.text}]
            # Training takes a special token that a row spells out for text, and a server doesn't.
            if not formatter.vocabulary.has_disguise(marked.text):
                yield Trial(
                    messages,
                    marked.text,
                    formatter.vocabulary.encode([marked._replace(cuts=[])]).ids.tolist(),
                )


def ask_trained_model(designer: ModelDesigner, trials: list[Trial], stops: Sequence[int]) -> None:
    """Fill in the trials by the base as it was trained against, with the adapter unmerged."""
    blueprint = designer.draw()
    longest = max(len(it.prompt) for it in trials)
    alone = settings_from_keywords({"base_model": "-", "dataset": "-"}).settings
    step = plan_step(alone, blueprint, Lengths(longest, longest, mean=1), designer.ranks)
    decoding = designer.choose_decoding(blueprint, step, stops, longest + MOST_NEW_TOKENS)
    engine = load_engine(designer, blueprint, step, SupervisedFineTuning())
    prompts = [it.prompt for it in trials]

    def note_likeliest(logits: Tensor, numbers: Sequence[int]) -> list[int]:
        for row, number in zip(logits, numbers, strict=True):
            if len(trials[number].trained) < _COMPARED_TOKENS:
                trials[number].trained.append(row.float().softmax(-1).cpu())
        return logits.argmax(-1).tolist()

    def follow_answer(logits: Tensor, numbers: Sequence[int]) -> list[int]:
        for row, number in zip(logits, numbers, strict=True):
            trials[number].untrained.append(row.float().softmax(-1).cpu())
        return [
            it.answer[min(len(it.untrained), len(it.answer)) - 1] for it in map(trials.__getitem__, numbers)
        ]

    logger.info(f"The trained model answers {len(prompts)} prompts, in up to {MOST_NEW_TOKENS} tokens each.")
    answers = engine.answer(prompts, decoding, MOST_NEW_TOKENS, lambda: None, note_likeliest)
    for trial, answer in zip(trials, answers, strict=True):
        trial.answer = answer
        del trial.trained[len(answer) :]
    if blueprint.lora_config:
        with blueprint.model.disable_adapter():
            engine.answer(prompts, decoding, _COMPARED_TOKENS, lambda: None, follow_answer)
    engine.strategy.close()
