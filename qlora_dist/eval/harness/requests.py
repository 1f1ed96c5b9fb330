"""Turns the harness's requests into tokens by the rules of its `hf` back end, and the engine's answers back."""

import functools
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from lm_eval.api.instance import Instance
from lm_eval.api.model import LM
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
from transformers import GenerationConfig, PreTrainedTokenizerBase

from qlora_dist.data.render.choices import ChoicePrompt
from qlora_dist.errors import InputError
from qlora_dist.eval.task_requests import GenerationRequest, TaskAnswers, TaskRequests

# transformers' defaults, for what neither the task nor the model's generation config says.
_DECODING_DEFAULTS = {"top_k": 50, "top_p": 1.0, "repetition_penalty": 1.0}
# What `generate` also does and the engine doesn't, with the value that switches it off.
_LACKING_OPTIONS = {
    "num_beams": 1,
    "no_repeat_ngram_size": 0,
    "min_length": 0,
    "min_new_tokens": 0,
    "min_p": 0,
}


class RequestEncoder:
    """Collects requests as tokens, and remembers where the answer to each will stand."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, max_length: int, generation: GenerationConfig
    ) -> None:
        self.requests = TaskRequests()
        self.places: dict[int, list[tuple[int, int]]] = {}
        """By a request's `id`: each of its contexts and continuations, or its place among the generated."""
        self.truncated: Counter[str] = Counter()
        """For each task, how many requests lost their first tokens."""
        self.tokenizer = tokenizer
        self._max_length = max_length
        self._generation = generation
        first = tokenizer.bos_token_id
        self._prefix_token: int = tokenizer.eos_token_id if first is None else first
        self._prefix_text = tokenizer.decode(self._prefix_token)
        self._encode_context = functools.lru_cache(maxsize=2)(self._encode)

    def add(self, instances: Sequence[Instance]) -> None:
        """Takes one task's requests."""
        contexts: dict[tuple[int, ...], int] = {}
        document = None
        for instance in instances:
            if instance.doc_id != document:
                contexts, document = {}, instance.doc_id
            if instance.request_type == "generate_until":
                start, request = len(self.requests.generated), self._generation_request(instance)
                self.requests.generated += [request] * instance.repeats
                self.places[id(instance)] = [(start + it, 0) for it in range(instance.repeats)]
            elif instance.request_type == "loglikelihood":
                self.places[id(instance)] = [self._add_pair(instance, *self._pair(*instance.args), contexts)]
            else:
                windows = self._windows(*instance.args)
                self.places[id(instance)] = [self._add_pair(instance, *it, {}) for it in windows]

    def _encode(self, text: str) -> list[int]:
        has_prefix = text.startswith(self._prefix_text)
        return self.tokenizer.encode(text, add_special_tokens=not has_prefix, verbose=False)

    def _pair(self, context: str, continuation: str) -> tuple[list[int], list[int]]:
        if not context:
            ids = self.tokenizer.encode(continuation, add_special_tokens=False, verbose=False)
            return [self._prefix_token], ids[1:] if ids[:1] == [self._prefix_token] else ids
        # Spaces at the context's end belong to the next word.
        before = self._encode_context(context.rstrip())
        return before, self._encode(context + continuation)[len(before) :]

    def _windows(self, text: str) -> list[tuple[list[int], list[int]]]:
        windows = get_rolling_token_windows(self._encode(text), self._prefix_token, self._max_length, 1)
        return list(map(make_disjoint_window, windows))

    def _add_pair(
        self,
        instance: Instance,
        context: list[int],
        continuation: list[int],
        known: dict[tuple[int, ...], int],
    ) -> tuple[int, int]:
        """`known` has the places of the document's contexts so far, which its continuations share."""
        where = f"In {instance.task_name}, document {instance.doc_id}"
        if not (context and continuation):
            raise InputError(
                f"{where} has a {'continuation' if context else 'context'} with no token of its own.",
                "Check the document, and the task's doc_to_text, doc_to_choice and target_delimiter.",
            )
        room = self._max_length + 1 - len(continuation)  # The last token is only predicted.
        if room < 1:
            raise InputError(
                f"{where} has a continuation of {len(continuation):,} tokens, and the context is {self._max_length:,}.",
                "Raise --max_length, or leave the task out.",
            )
        self.truncated[instance.task_name] += len(context) > room
        kept, scored = context[-room:], self.requests.scored
        place = known.setdefault(tuple(kept), len(scored))
        choices = [*(scored[place].choices if place < len(scored) else ()), tuple(continuation)]
        scored[place : place + 1] = [ChoicePrompt(kept, (), choices)]
        return place, len(choices) - 1

    def _generation_request(self, instance: Instance) -> GenerationRequest:
        text, asked = instance.args
        options = self._decoding_options(instance.task_name, asked)
        if (room := self._max_length - options["max_new_tokens"]) < 1:
            raise InputError(
                f"{instance.task_name} generates up to {options['max_new_tokens']:,} tokens, which leaves no room for"
                f" a prompt in a context of {self._max_length:,}.",
                "Raise --max_length, or lower the task's max_gen_toks.",
            )
        has_bos = bool(self.tokenizer.bos_token) and text.startswith(self.tokenizer.bos_token)
        if not (ids := self.tokenizer.encode(text, add_special_tokens=not has_bos, verbose=False)):
            raise InputError(
                f"In {instance.task_name}, document {instance.doc_id} has an empty prompt.",
                "Check the document, and the task's doc_to_text.",
            )
        self.truncated[instance.task_name] += len(ids) > room
        return GenerationRequest(prompt=ids[-room:], **options)

    def _decoding_options(self, task: str, asked: Mapping[str, Any]) -> dict[str, Any]:
        """The task's generation_kwargs, above the model's generation config."""
        own: dict[str, Any] = dict(normalize_gen_kwargs(dict(asked)))
        names = (*_DECODING_DEFAULTS, *_LACKING_OPTIONS)
        published = {name: it for name in names if (it := getattr(self._generation, name, None)) is not None}
        until, most, samples = own.pop("until"), own.pop("max_gen_toks"), own.pop("do_sample")
        temperature = float(own.pop("temperature", 0))
        options = _DECODING_DEFAULTS | published | own
        if not samples:
            options |= {"top_k": 0, "top_p": 1.0, "min_p": 0}
        for name, value in options.items():
            if name not in _DECODING_DEFAULTS and value not in (None, _LACKING_OPTIONS.get(name)):
                origin = "its generation_kwargs" if name in own else "the model's generation config"
                raise InputError(
                    f"{task} would generate with {name} {value}, from {origin}, which isn't done here.",
                    "Leave the task out; or give a copy of its YAML file in --include_path, with that switched off.",
                )
        return {
            "until": [*filter(None, until), *filter(None, [self.tokenizer.eos_token])],
            "max_new_tokens": most,
            "temperature": temperature,
            "top_k": int(options["top_k"] or 0),
            "top_p": float(options["top_p"] or 1),
            "repetition_penalty": float(options["repetition_penalty"] or 1),
        }


class EngineLM(LM):
    """The harness's model interface, over the answers that the engine gave to an encoder's requests.

    The engine gets all requests at once, and before the harness asks, so that its memory is planned for them.
    To the harness this is one process, however many ranks computed the answers.
    """

    def __init__(self, encoder: RequestEncoder, answers: TaskAnswers) -> None:
        super().__init__()
        self._encoder = encoder
        self._answers = answers

    def loglikelihood(self, requests: list[Instance]) -> list[tuple[float, bool]]:
        return [self._scored(it)[0] for it in requests]

    def loglikelihood_rolling(self, requests: list[Instance]) -> list[float]:
        return [sum(window for window, _ in self._scored(it)) for it in requests]

    def generate_until(self, requests: list[Instance]) -> list[str]:
        encoder = self._encoder
        repeats = {id(it): iter(encoder.places[id(it)]) for it in requests}
        texts = []
        for place, _ in (next(repeats[id(it)]) for it in requests):
            text = encoder.tokenizer.decode(self._answers.generated[place], skip_special_tokens=True)
            texts.append(
                postprocess_generated_text(text, list(encoder.requests.generated[place].until), None)
            )
        return texts

    def _scored(self, request: Instance) -> list[tuple[float, bool]]:
        return [
            self._answers.scored[context][choice] for context, choice in self._encoder.places[id(request)]
        ]
