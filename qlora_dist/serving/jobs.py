"""Turns a request's body into a job: the completions to decode, each with its prompt, seed and constraints."""

import contextlib
import functools
import secrets
import tempfile
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from qlora_dist.data.images import ImageInfo
from qlora_dist.data.render.tokens import RenderedText
from qlora_dist.errors import InputError
from qlora_dist.generation.json_schema import JsonSchemaConstraint
from qlora_dist.generation.sampling import LogitsProcessor, Request, sample_seeds
from qlora_dist.generation.tool_calls import ToolCallParser, ToolCallSyntax, probe_tool_call_syntax
from qlora_dist.kernels.attention import to_device
from qlora_dist.serving.choices import Choice, ReplySplitter
from qlora_dist.serving.model import ServedModel
from qlora_dist.serving.prompts import EncodedPrompt, PromptTooLong
from qlora_dist.serving.protocol import (
    ApiError,
    ChatRequest,
    CompletionRequest,
    Function,
    JsonObject,
    SamplingRequest,
    parse_body,
    validate_request,
)

_MAX_IMAGES = 32

ProcessorFactory = Callable[[Sequence[int]], LogitsProcessor]
"""From a prompt to the processor of one of its completions."""


@dataclass(eq=False)
class Job:
    """The work of one HTTP request."""

    asked: SamplingRequest
    choices: list[Choice]
    prompt_tokens: int
    images: Mapping[int, ImageInfo] = field(default_factory=dict)
    files: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)
    """Closing it removes the images."""


class JobBuilder:
    """Checks requests and builds their jobs. One thread uses it. Raises ApiError or InputError."""

    def __init__(self, model: ServedModel, model_name: str) -> None:
        self._model = model
        self._model_name = model_name
        self._endings = tuple(model.tokenizer.decode([it]) for it in model.stop_token_ids)

    def build_completion(self, body: bytes) -> Job:
        asked = validate_request(CompletionRequest, parse_body(body))
        self.check_model_name(asked.model)
        prompts = [self._model.prompts.encode_text(it) for it in asked.prompt]
        return self._build(asked, prompts, asked.logprobs, None, lambda: None)

    def build_chat(self, body: bytes) -> Job:
        fields = parse_body(body)
        asked = validate_request(ChatRequest, fields)
        self.check_model_name(asked.model)
        encoder, functions = self._model.prompts, asked.callable_functions
        effort = {"reasoning_effort": asked.reasoning_effort} if asked.reasoning_effort else {}
        variables = asked.chat_template_kwargs | effort
        if (image_count := sum(it.image_count for it in asked.messages)) > _MAX_IMAGES:
            raise ApiError(400, f"The request is over the limit of {_MAX_IMAGES} images.", "messages")
        with contextlib.ExitStack() as files:
            index = None
            if image_count:
                folder = files.enter_context(tempfile.TemporaryDirectory(prefix="qlora-dist-images-"))
                index = encoder.new_image_index(Path(folder))
            messages = [it.model_dump(exclude_none=True) for it in asked.messages]
            # The tools go to the template as they came, since it prints their keys in that order.
            prompt = encoder.encode_messages(
                messages, fields["tools"] if functions else None, variables, index
            )
            calls = forced = None
            if functions or effort:
                template = encoder.chat_template(has_tools=bool(functions), variables=variables)
                if effort.keys() & set(template.unread_variables):
                    raise ApiError(
                        400, "The model's chat template has no reasoning_effort.", "reasoning_effort"
                    )
            if functions:
                syntax = probe_tool_call_syntax(template, self._endings)
                schemas = {it.name: it.parameters for it in functions}
                calls = ToolCallParser(syntax, schemas, only_one=not asked.parallel_tool_calls)
                forced = self._forced_call(asked, syntax)
            top_k = asked.top_logprobs if asked.logprobs else None
            job = self._build(asked, [prompt], top_k, forced, lambda: ReplySplitter(prompt.text, calls))
            job.images, job.files = index.images if index else {}, files.pop_all()
        return job

    def check_model_name(self, name: str | None) -> None:
        if name not in (None, self._model_name):
            message = f"This server has only the model {self._model_name!r}."
            raise ApiError(404, message, "model", "model_not_found")

    def _build(
        self,
        asked: SamplingRequest,
        prompts: list[EncodedPrompt],
        top_k: int | None,
        constrain: ProcessorFactory | None,
        new_splitter: Callable[[], ReplySplitter | None],
    ) -> Job:
        limit, longest = self._model.prompts.max_length, max(len(it.ids) for it in prompts)
        if asked.max_tokens and longest + asked.max_tokens > limit:
            raise PromptTooLong(
                f"The prompt's {longest:,} tokens and {asked.max_tokens:,} for the completion are over the context,"
                f" which is {limit:,} tokens (--max_length).",
                "Shorten the prompt, or lower max_tokens.",
            )
        if (schema := asked.response_schema) is not None:
            constrain = self._compile(schema).new_logits_processor
        penalize = self._penalties(asked)
        repeated = [it.ids for it in prompts for _ in range(asked.n)]
        seeds = sample_seeds(secrets.randbits(63) if asked.seed is None else asked.seed, repeated)
        requests = [
            Request(
                ids,
                asked.max_tokens or limit - len(ids),
                asked.temperature,
                asked.top_p,
                seed,
                logits_processor=chain_processors(penalize, constrain(ids) if constrain else None),
                top_k_reported=top_k or 0,
            )
            for ids, seed in zip(repeated, seeds, strict=True)
        ]
        choices = [
            Choice(
                index, it, self._model.tokenizer, new_splitter(), asked.stop, with_log_probs=top_k is not None
            )
            for index, it in enumerate(requests)
        ]
        return Job(asked, choices, sum(len(it.ids) for it in prompts))

    def _penalties(self, asked: SamplingRequest) -> LogitsProcessor | None:
        bias = {int(token): it for token, it in asked.logit_bias.items()}
        if max(bias, default=0) >= (size := self._model.prompts.vocab_size):
            raise ApiError(400, f"logit_bias has a token outside the vocabulary of {size:,}.", "logit_bias")
        if not (bias or asked.presence_penalty or asked.frequency_penalty):
            return None
        return _penalize_and_bias(asked.presence_penalty, asked.frequency_penalty, bias)

    def _forced_call(self, asked: ChatRequest, syntax: ToolCallSyntax) -> ProcessorFactory | None:
        """What makes the model call a tool, if it must. Arguments that are written as JSON then fit their schema."""
        are_constrained = asked.must_call and syntax.pairs is None
        if not are_constrained and any(it.strict for it in asked.callable_functions):
            raise ApiError(
                400,
                "strict is enforced only where tool_choice requires a call, and the chat template writes"
                " its arguments as JSON. Leave it out.",
                "tools",
                "unsupported_parameter",
            )
        if not asked.must_call:
            return None
        starts = {}
        for function in asked.callable_functions:
            text = RenderedText(syntax.forced_start(function.name), [], [])
            ids = tuple(self._model.prompts.vocabulary.encode([text]).ids.tolist())
            starts[ids] = (
                self._constrain_arguments(function).new_logits_processor if are_constrained else None
            )
        return lambda _: _force_one_start(starts)

    def _constrain_arguments(self, function: Function) -> JsonSchemaConstraint:
        try:
            return self._compile(
                (function.parameters or {"additionalProperties": False}) | {"type": "object"}
            )
        except InputError:
            if function.strict:
                raise
            return self._any_object

    @functools.cached_property
    def _any_object(self) -> JsonSchemaConstraint:
        return self._compile({"type": "object"})

    def _compile(self, schema: JsonObject) -> JsonSchemaConstraint:
        model = self._model
        return JsonSchemaConstraint(schema, model.tokenizer, model.stop_token_ids, model.prompts.vocab_size)


def _penalize_and_bias(presence: float, frequency: float, bias: Mapping[int, float]) -> LogitsProcessor:
    """OpenAI's penalties, which count the completion's tokens, and its logit_bias."""

    def process(logits: Tensor, completion: Sequence[int]) -> Tensor:
        shift = np.zeros(len(logits), np.float32)
        shift[list(bias)] = list(bias.values())
        counts = Counter(completion)
        shift[list(counts)] -= [presence + frequency * it for it in counts.values()]
        return logits + to_device(shift, logits.device)

    return process


def _force_one_start(
    starts: Mapping[tuple[int, ...], Callable[[], LogitsProcessor] | None],
) -> LogitsProcessor:
    """Makes a completion begin with one of the token sequences. Its value makes the processor for what follows."""
    following: dict[tuple[int, ...], LogitsProcessor] = {}

    def process(logits: Tensor, completion: Sequence[int]) -> Tensor:
        place = len(completion)
        matching = [it for it in starts if it[:place] == tuple(completion[: len(it)])]
        if (whole := next((it for it in matching if len(it) <= place), None)) is None:
            allowed = np.zeros(len(logits), bool)
            allowed[[it[place] for it in matching]] = True
            return torch.where(to_device(allowed, logits.device), logits, -torch.inf)
        if whole not in following and (new_processor := starts[whole]):
            following[whole] = new_processor()
        return following[whole](logits, completion[len(whole) :]) if whole in following else logits

    return process


def chain_processors(*processors: LogitsProcessor | None) -> LogitsProcessor | None:
    """Applies those that are given, in order. None if there is none, since decoding is faster then."""
    given = [it for it in processors if it]

    def process(logits: Tensor, completion: Sequence[int]) -> Tensor:
        for processor in given:
            logits = processor(logits, completion)
        return logits

    return process if given else None
