"""Answers to prompts, in the run's own template and up to its own stop tokens."""

import dataclasses
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from transformers import GenerationConfig

from qlora_dist.config.commands.inference import DecodingSettings, GenerateModelSettings, PromptSettings
from qlora_dist.config.data import DataSettings
from qlora_dist.config.parallel import ParallelSettings
from qlora_dist.data.file_plan import read_prompts
from qlora_dist.data.render.prompt_format import Prompt, PromptFormat, continuation
from qlora_dist.data.rows.values import BadRow
from qlora_dist.errors import InputError
from qlora_dist.inference.loading import design, load
from qlora_dist.inference.subject import Subject, open_subject
from qlora_dist.model.traits import has_length_dependent_positions
from qlora_dist.model.weights.save import generation_config
from qlora_dist.parallel.strategy import Layout, make_strategy
from qlora_dist.runtime.ranks import join_ranks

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
    subject = open_subject(model.adapter, model.base_model, model.revision, model.trust_remote_code)
    with join_ranks(hang_minutes=ParallelSettings.hang_minutes) as ranks:
        settings = subject.model_settings(
            model.quantization or subject.quantization, model.dtype, False, ranks.device
        )
        plan = design(subject, settings, ranks)
        tokenizer, context = subject.tokenizer(plan.vocab_size), plan.source.context_length
        prompt_format = _prompt_format(subject, tokenizer, asked)
        prompts = _encoded_prompts(asked, prompt_format, tokenizer, context)
        stops = generation_config(plan.source, prompt_format.stop_token_ids).eos_token_id
        load(plan, make_strategy(Layout("single"), ranks))

        torch.manual_seed(decoding.seed)
        compute = plan.blueprint.storage.compute
        longest = max(map(len, prompts)) + decoding.max_new_tokens
        size = (
            1 if has_length_dependent_positions(plan.blueprint.bare.config, longest) else decoding.batch_size
        )
        for batch, room in _batches(prompts, size, decoding.max_new_tokens, context):
            with torch.autocast(ranks.device.type, compute, enabled=compute != torch.float32):
                rows = _continue(plan.blueprint.model, batch, room, stops, decoding, ranks.device.torch)
            for prompt, row in zip(batch, rows, strict=True):
                end = next((index for index, token in enumerate(row) if token in stops), None)
                yield Answer(
                    tokenizer.decode(prompt), continuation(tokenizer, prompt, row[:end]), end is not None
                )


def _prompt_format(subject: Subject, tokenizer: Any, asked: PromptSettings) -> PromptFormat:
    run = (
        PromptFormat.from_json(subject.record.prompt_format)
        if subject.record
        else PromptFormat.default(tokenizer)
    )
    return dataclasses.replace(
        run,
        system_prompt=run.system_prompt if asked.system_prompt is None else asked.system_prompt,
        prompt_column=asked.prompt_column or run.prompt_column,
        chat_template_kwargs=run.chat_template_kwargs | (asked.chat_template_kwargs or {}),
    )


def _encoded_prompts(
    asked: PromptSettings, prompt_format: PromptFormat, tokenizer: Any, context: int | None
) -> list[list[int]]:
    """All of them before the weights load, so that a bad row costs nothing."""
    prompts: list[Prompt] = [it for it in (asked.prompt, asked.messages) if it is not None]
    if asked.dataset is not None:
        prompts += read_prompts(
            DataSettings(dataset=asked.dataset, encoding=asked.encoding), prompt_format.hints
        )
    encoded = []
    for number, prompt in enumerate(prompts, start=1):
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


def _continue(
    model: Any,
    prompts: list[list[int]],
    room: int,
    stops: list[int],
    decoding: DecodingSettings,
    device: torch.device,
) -> list[list[int]]:
    width = max(map(len, prompts))
    ids = torch.tensor([[stops[0]] * (width - len(it)) + it for it in prompts], device=device)
    mask = torch.tensor([[0] * (width - len(it)) + [1] * len(it) for it in prompts], device=device)
    sampling = {"do_sample": True, "temperature": decoding.temperature, "top_p": decoding.top_p, "top_k": 0}
    config = GenerationConfig(
        max_new_tokens=room,
        eos_token_id=stops,
        pad_token_id=stops[0],
        use_cache=True,
        **(sampling if decoding.temperature else {"do_sample": False}),
    )
    return model.generate(input_ids=ids, attention_mask=mask, generation_config=config)[:, width:].tolist()
