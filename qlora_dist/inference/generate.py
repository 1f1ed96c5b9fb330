"""Answers to prompts, in the run's own template and up to its own stop tokens."""

import dataclasses
import functools
import logging
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from transformers import PreTrainedTokenizerBase

from qlora_dist.config.commands.inference import DecodingSettings, GenerateModelSettings, PromptSettings
from qlora_dist.config.data import DataSettings
from qlora_dist.config.fields import as_names
from qlora_dist.config.parallel import ParallelSettings
from qlora_dist.data.render.prompt_format import Prompt, PromptFormat, continuation
from qlora_dist.data.rows.values import BadRow
from qlora_dist.data.source_formats import format_for, read_formatted_prompts, source_formats
from qlora_dist.errors import InputError
from qlora_dist.inference.loading import load_for_inference
from qlora_dist.inference.subject import Subject, open_subject
from qlora_dist.model.source import open_model
from qlora_dist.model.traits import find_batching_obstacle
from qlora_dist.model.weights.save import generation_config
from qlora_dist.parallel.factory import make_strategy
from qlora_dist.parallel.strategy import Layout
from qlora_dist.runtime.ranks import join_ranks
from qlora_dist.step.decode import Continuations, decode, likeliest, sampled
from qlora_dist.step.design import ModelDesigner

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Answer:
    prompt: str
    """As the model saw it."""
    answer: str
    stopped: bool
    """Whether the model ended its turn, and wasn't cut off."""


def run_generation(
    model: GenerateModelSettings, asked: PromptSettings, decoding: DecodingSettings
) -> Iterator[Answer]:
    """In the prompts' order, a batch at a time."""
    with join_ranks(hang_minutes=ParallelSettings.hang_minutes) as ranks:
        subject = open_subject(model.adapter, model.base_model, model.revision, model.trust_remote_code)
        settings = subject.model_settings(
            model.quantization or subject.quantization, model.dtype, False, ranks.device
        )
        designer = ModelDesigner(open_model(settings), ranks, subject.adapter)
        blueprint = designer.draw()
        tokenizer = subject.tokenizer()
        context = subject.source.context_length
        formats = _prompt_formats(subject, tokenizer, asked)
        prompts = _encoded_prompts(asked, formats, tokenizer, context)
        stops = generation_config(subject.source, formats[0].stop_token_ids).eos_token_id
        if obstacle := designer.find_generation_obstacle(blueprint):
            logger.warning(
                f"Answering one prompt at a time with no cache, which is slow. With one, {obstacle}."
            )
        longest = max(map(len, prompts)) + decoding.max_new_tokens
        is_alone = obstacle or find_batching_obstacle(blueprint.bare.config, longest)
        strategy = make_strategy(Layout("single"), ranks)
        load_for_inference(designer, blueprint, strategy)

        torch.manual_seed(decoding.seed)
        choose = (
            functools.partial(sampled, decoding.temperature, decoding.top_p)
            if decoding.temperature
            else likeliest
        )
        for batch, room in _batches(
            prompts, 1 if is_alone else decoding.batch_size, decoding.max_new_tokens, context
        ):
            answers = decode(strategy, Continuations(batch, use_cache=not obstacle), stops, room, choose)
            for prompt, answer in zip(batch, answers, strict=True):
                stopped = answer[-1] in stops
                text = continuation(tokenizer, prompt, answer[:-1] if stopped else answer)
                yield Answer(tokenizer.decode(prompt), text, stopped)


def _prompt_formats(
    subject: Subject, tokenizer: PreTrainedTokenizerBase, asked: PromptSettings
) -> list[PromptFormat]:
    run = (
        PromptFormat.from_json(subject.record.prompt_format)
        if subject.record
        else PromptFormat.default(tokenizer)
    )
    return [
        dataclasses.replace(
            own,
            system_prompt=own.system_prompt if asked.system_prompt is None else asked.system_prompt,
            prompt_column=asked.prompt_column or own.prompt_column,
            ignore_columns=own.ignore_columns + as_names(asked.ignore_columns),
            chat_template_kwargs=own.chat_template_kwargs | (asked.chat_template_kwargs or {}),
        )
        for own in source_formats(run)
    ]


def _encoded_prompts(
    asked: PromptSettings,
    formats: list[PromptFormat],
    tokenizer: PreTrainedTokenizerBase,
    context: int | None,
) -> list[list[int]]:
    """All of them before the weights load, so that a bad row costs nothing."""
    given: list[Prompt] = [it for it in (asked.prompt, asked.messages) if it is not None]
    prompts = [(format_for(formats, it), it) for it in given]
    if asked.dataset is not None:
        prompts += read_formatted_prompts(
            DataSettings(dataset=asked.dataset, encoding=asked.encoding), formats
        )
    encoded = []
    for number, (prompt_format, prompt) in enumerate(prompts, start=1):
        try:
            ids = prompt_format.encode_prompt(tokenizer, prompt)
        except BadRow as error:
            raise InputError(f"Prompt {number}: {error.cause}", error.fix) from None
        if not ids:
            raise InputError(f"Prompt {number} is empty.", "Give some text for the model to continue.")
        if context and len(ids) >= context:
            raise InputError(
                f"Prompt {number} has {len(ids):,} tokens, and the model's context is {context:,}.",
                "Shorten it.",
            )
        encoded.append(ids)
    if not encoded:
        raise InputError("--dataset has no rows.", "Check its path and split.")
    return encoded


def _batches(
    prompts: list[list[int]], size: int, wanted: int, context: int | None
) -> Iterator[tuple[list[list[int]], int]]:
    """Each with the most tokens to add. A prompt near the context's end goes alone, to cut no other short."""
    batch: list[list[int]] = []
    for prompt in prompts:
        room = min(wanted, context - len(prompt)) if context else wanted
        if batch and (len(batch) == size or room < wanted):
            yield batch, wanted
            batch = []
        if room < wanted:
            yield [prompt], room
        else:
            batch.append(prompt)
    if batch:
        yield batch, wanted
