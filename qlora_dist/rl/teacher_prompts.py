"""Each prompt as the teacher gets it, in its own template, and the check that both models have one vocabulary."""

import dataclasses
import datetime
import hashlib
import itertools
import logging
import re
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from transformers import PreTrainedTokenizerBase

from qlora_dist.config.data import DataSettings
from qlora_dist.data.cache import TokenizedDataset
from qlora_dist.data.framing import prompt_defaults_of
from qlora_dist.data.prepare import PreparedData, prepare_data
from qlora_dist.data.render.prompt_format import PromptFormat
from qlora_dist.data.render.prompts import RolloutOptions
from qlora_dist.data.render.template import unused_template_kwargs
from qlora_dist.data.source_plan import uses_chat_template
from qlora_dist.data.summary import elide_middle
from qlora_dist.engine.resolve import InferenceModel
from qlora_dist.errors import InputError
from qlora_dist.eval.metrics import opens_reasoning
from qlora_dist.rl.rollout import read_prompt_rows
from qlora_dist.runtime.logs import escape_control_chars, shows_progress_bars

logger = logging.getLogger(__name__)

_PROMPTS_COMPARED = 256
_UNFIT_ROWS_FIX = (
    "Give rows in a form that the teacher was made for; --drop_system_message holds for both models."
    " Or let it write the answers with `qlora-dist generate --dataset`, and train on those with sft."
)
# Releases of one family name their spare tokens differently.
_SPARE_TOKEN = re.compile(r"<\W?(reserved|unused|SPECIAL_|dummy_|extra_)\w*\W?>|\[control_\d+\]")


def require_same_tokens(
    student: PreTrainedTokenizerBase, teacher: PreTrainedTokenizerBase, name: str
) -> None:
    """Refuses a teacher to which an id means something else than to the student."""
    own, theirs = ({index: text for text, index in it.get_vocab().items()} for it in (student, teacher))
    differing = [
        index
        for index in sorted(own.keys() | theirs.keys())
        if own.get(index) != theirs.get(index)
        and not any(_SPARE_TOKEN.fullmatch(it.get(index, "")) for it in (own, theirs))
    ]
    if differing:
        first = differing[0]
        shown = [repr(it[first]) if first in it else "no token" for it in (own, theirs)]
        raise InputError(
            f"The teacher has another tokenizer, so its distributions aren't over the student's tokens:"
            f" {len(differing):,} id(s) differ, such as {first}, which is {shown[0]} to the student and {shown[1]}"
            f" to {name}.",
            "Let the teacher write the answers with `qlora-dist generate --dataset FILE --output answers.jsonl`,"
            " and train on those with `qlora-dist sft --dataset answers.jsonl`.",
        )


@dataclass(frozen=True)
class TeacherPrompts:
    """The teacher's form of the prompts of a run's data."""

    own: PreparedData
    """All rows, in the teacher's template; or the student's data, if the teacher has none."""
    places: dict[TokenizedDataset, list[tuple[TokenizedDataset, int]]]
    """For each example of the student's stores, where the teacher's is."""
    end_tokens: tuple[int, int] | None
    """As in `TeacherLogits`."""

    @classmethod
    def prepare(cls, teacher: InferenceModel, settings: DataSettings, data: PreparedData) -> "TeacherPrompts":
        """Tokenises the data again. A flag that says what a row holds is for both models, and a template for one."""
        tokenizer = teacher.tokenizer()
        stores = [it for it in (data.train, data.eval) if it is not None]
        if not (tokenizer.chat_template or teacher.record):
            logger.info("The teacher has no chat template, so it gets the prompts as the student does.")
            same = {it: [(it, index) for index in range(len(it))] for it in stores}
            return cls(data, same, _end_tokens(_answer_ending(data), tokenizer.eos_token_id))
        try:
            own = _tokenize_for_teacher(teacher, tokenizer, settings, data)
        except InputError as error:
            # Its own fix would name flags that are the student's.
            raise InputError(f"In the teacher's template: {error.cause}", _UNFIT_ROWS_FIX) from None
        by_origin = {
            origin: (store, index)
            for store in (own.train, own.eval)
            if store is not None
            for index, origin in enumerate(store.origins.tolist())
        }
        for store in stores:
            origins = enumerate(store.origins.tolist())
            if lacking := [index for index, origin in origins if origin not in by_origin]:
                raise InputError(
                    f"{len(lacking):,} prompt(s) don't fit the teacher's template,"
                    f" such as {next(read_prompt_rows(data, store, lacking[:1])).place}.",
                    _UNFIT_ROWS_FIX,
                )
        places = {it: [by_origin[origin] for origin in it.origins.tolist()] for it in stores}
        prompts = cls(own, places, _end_tokens(_answer_ending(data), _answer_ending(own)))
        _compare_prompts(data, prompts, tokenizer)
        return prompts

    def ids(self, store: TokenizedDataset, index: int) -> np.ndarray:
        """The teacher's prompt for an example of one of the student's stores."""
        own, place = self.places[store][index]
        return own[place].input_ids

    def lengths(self, store: TokenizedDataset) -> np.ndarray:
        return np.array([own.lengths[place] for own, place in self.places[store]])

    def extra_tokens(self, stores: Iterable[TokenizedDataset]) -> int:
        """The most by which a prompt of the student's `stores` is longer for the teacher."""
        return max(0, *(int((self.lengths(it) - it.lengths).max()) for it in stores))

    @property
    def fingerprint(self) -> str:
        """Of its tokens, for the student's examples in their order."""
        digests = [own.digests[place] for own, place in itertools.chain(*self.places.values())]
        return hashlib.sha256(np.array(digests, "<u8").tobytes()).hexdigest()[:32]


def _compare_prompts(data: PreparedData, prompts: TeacherPrompts, tokenizer: PreTrainedTokenizerBase) -> None:
    """Refuses templates in which one answer can't follow both prompts, and logs the teacher's first."""
    train = data.train
    for index in range(0, len(train), max(1, len(train) // _PROMPTS_COMPARED)):
        own, theirs = (
            tokenizer.decode(it.tolist()) for it in (train[index].input_ids, prompts.ids(train, index))
        )
        if index == 0 and own != theirs:
            logger.info(
                f"The first prompt, as the teacher gets it:\n{elide_middle(escape_control_chars(theirs))}"
            )
        source = data.sources[train.origins["source"][index]]
        formatter = source.converter.formatter
        is_raw = not uses_chat_template(source) and "default" in formatter.chat.dated_templates
        if (
            is_raw
            and formatter.is_templated(own)
            and formatter.format.chat_template != tokenizer.chat_template
        ):
            raise InputError(
                "The prompts are in the student's chat template already, and the teacher has another.",
                "Give them as plain questions or as messages.",
            )
        if opens_reasoning(own) != opens_reasoning(theirs):
            one, other = ("student", "teacher") if opens_reasoning(own) else ("teacher", "student")
            raise InputError(
                f"The {one}'s template opens a reasoning block before the answer, and the {other}'s doesn't,"
                " so the same tokens would be thoughts to one and the answer to the other.",
                "Give the student the teacher's template, as --chat_template FILE. If one reads enable_thinking,"
                " --chat_template_kwargs may make them alike.",
            )


def _end_tokens(students: int, teachers: int | None) -> tuple[int, int] | None:
    return None if teachers is None or teachers == students else (students, teachers)


def _tokenize_for_teacher(
    teacher: InferenceModel, tokenizer: PreTrainedTokenizerBase, settings: DataSettings, data: PreparedData
) -> PreparedData:
    variables, run = settings.chat_template_kwargs or {}, teacher.record
    unread = unused_template_kwargs(variables, tokenizer.chat_template)
    # A format string has words of the user's own, without which the teacher would be asked something else.
    is_students_style = "{" not in settings.prompt_template and settings.no_input_template is None
    return prepare_data(
        dataclasses.replace(
            settings,
            chat_template=None,
            chat_template_kwargs={name: it for name, it in variables.items() if name not in unread} or None,
            prompt_template="auto" if is_students_style else settings.prompt_template,
            max_length=None,
        ),
        tokenizer,
        context_length=None,  # It is checked with the answers.
        vocab_size=max(teacher.source.vocab_size, len(tokenizer)),
        start_date=datetime.date.fromisoformat(data.prompt_format.date),
        show_progress=shows_progress_bars(),
        objective="distill",
        inherited=prompt_defaults_of(PromptFormat.from_json(run.prompt_format)) if run else None,
        rollouts=RolloutOptions(0),
        keeps_every_row=True,
    )


def _answer_ending(data: PreparedData) -> int:
    """The token that ends an answer of the first source."""
    source = data.sources[0]
    vocabulary = source.converter.formatter.vocabulary
    is_chat = uses_chat_template(source)
    return data.prompt_format.stop_token_ids[0] if is_chat else vocabulary.added_ids[vocabulary.eos]
