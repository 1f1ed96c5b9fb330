"""Reads the rows that are scored: each one's prompt, its expected answer and any choices."""

import dataclasses
import logging
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np
from transformers import PreTrainedTokenizerBase

from qlora_dist.data.cache import TokenizedDataset
from qlora_dist.data.file_plan import FilePlan, image_base_folder
from qlora_dist.data.images import ImageIndex
from qlora_dist.data.parse.columns import ColumnUsage
from qlora_dist.data.parse.images import without_embedded_files
from qlora_dist.data.parse.values import BadRow
from qlora_dist.data.prepare import PreparedData
from qlora_dist.data.read.files import row_location
from qlora_dist.data.render.choices import ChoiceEncoder, Choices, find_choice, read_label
from qlora_dist.data.render.examples import RowTokenizer
from qlora_dist.data.render.prompt_format import decode_completion
from qlora_dist.data.render.tokens import RenderedText, read_pretokenized_row
from qlora_dist.data.source_plan import SourcePlan
from qlora_dist.errors import InputError
from qlora_dist.eval.metrics import (
    EvalPrompt,
)

logger = logging.getLogger(__name__)


def read_eval_prompts(
    data: PreparedData,
    store: TokenizedDataset,
    tokenizer: PreTrainedTokenizerBase,
    context_length: int | None = None,
) -> list[EvalPrompt]:
    """Returns a prompt for each row of `store`: for a conversation's last answer, or a pair's chosen one."""
    questions = []
    answerless = overlong = 0
    choices, encoder = data.choices, ChoiceEncoder()
    for path, number, row, source in _source_rows(data, store):
        converter, plan = source.converter, source.files[path]
        ignored = converter.formatter.format.hints.ignored
        image_index = converter.new_image_index(plan)
        own = (
            image_index.mark_row_images(
                row, plan.text_columns, ignored, image_base_folder(path, source.settings)
            )
            if image_index
            else row
        )
        values = ColumnUsage(plan.preferences.split_sides(own)[0].row if plan.preferences else own, ignored)
        prompt, answer = _prompt_and_completion_ids(values, converter, plan, image_index)
        if not (prompt and answer):
            answerless += 1
        elif len(prompt) >= (converter.length_limit or np.inf):
            overlong += 1
        else:
            stops = [index for index, it in enumerate(answer) if it in data.prompt_format.stop_token_ids]
            expected = decode_completion(tokenizer, prompt, answer[: min(stops, default=len(answer))])
            closing = converter.formatter.completion_suffix(values, plan.shape, plan.style)
            expected = expected.rstrip().removesuffix(closing).rstrip() if closing else expected
            question = EvalPrompt(
                row_location(path, number),
                without_embedded_files(row),
                prompt,
                expected,
                len(answer),
                closing,
            )
            if choices:
                question = _with_choices(question, choices, encoder, values, converter, plan)
            if question.choices and question.choices.longest > (context_length or np.inf):
                overlong += 1
            else:
                questions.append(question)
    if overlong and not questions:
        raise InputError(
            f"No row can be scored: all {overlong:,} prompts fill the length limit.", "Raise --max_length."
        )
    if not questions:
        raise InputError(
            "--eval_metric scores answers, but no row has a prompt and an answer to it.",
            "Give prompts and answers, or conversations. In plain text, use --response_template; in token ids, labels.",
        )
    if answerless or overlong:
        logger.warning(
            f"Only {len(questions):,} rows are scored: {answerless:,} have no prompt and answer, and"
            f" {overlong:,} have a prompt that fills the length limit."
        )
    return questions


def _with_choices(
    question: EvalPrompt,
    choices: Choices,
    encoder: ChoiceEncoder,
    values: ColumnUsage,
    converter: RowTokenizer,
    plan: FilePlan,
) -> EvalPrompt:
    """Gives a prompt its choices, and the one of them that its row spells as the expected answer."""
    renderer = converter.formatter
    try:
        names = choices.of_row(values, plan.shape)
        encoded = encoder.encode(renderer, values, plan.shape, plan.style, question.prompt, names)
    except BadRow as bad:
        raise bad.with_location(question.place) from None
    expected = find_choice(read_label(renderer, values, plan.shape, plan.style) or "", names)
    assert expected, "A row whose answer is no choice has given no example."
    return dataclasses.replace(question, expected=expected, closing="", choices=encoded)


def _source_rows(
    data: PreparedData, store: TokenizedDataset
) -> Iterator[tuple[Path, int | str, dict[str, object], SourcePlan]]:
    for number, source in enumerate(data.sources):
        wanted = set(store.origins["row"][(store.origins["source"] == number) & ~store.is_bad].tolist())
        rows = islice(source.source.rows(source.options), max(wanted) + 1) if wanted else ()
        for position, (path, row) in enumerate(rows):
            if position in wanted:
                assert not isinstance(row.values, BadRow)
                yield path, row.number, row.values, source


def _prompt_and_completion_ids(
    values: ColumnUsage, converter: RowTokenizer, plan: FilePlan, image_index: ImageIndex | None
) -> tuple[list[int], list[int]]:
    """Tokenises a row's prompt and its last answer. Both are empty if the row has none."""
    formatter = converter.formatter
    if plan.shape.kind == "token ids":
        ids, mask = read_pretokenized_row(values, converter.vocab_size, None)
        edges = np.flatnonzero(np.diff(mask, prepend=False, append=False))
        start, stop = edges[-2:] if len(edges) else (0, 0)
        return ids[:start].tolist(), ids[start:stop].tolist()
    if not (parts := formatter.split_last_answer(values, plan.shape, plan.style)):
        return [], []
    prompt, answer = parts
    # Together, since an answer that is tokenised alone may gain a space.
    whole = RenderedText(
        prompt.text + answer, [(len(prompt.text), len(prompt.text + answer))], [len(prompt.text)]
    )
    tokens = formatter.vocabulary.encode([whole], image_index)
    return formatter.vocabulary.encode([prompt], image_index).ids.tolist(), tokens.ids[tokens.mask].tolist()
