"""Checks that a saved tokenizer and template, used as a server uses them, give the ids that were trained on."""

import datetime
import logging
from itertools import zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Any, NotRequired, TypedDict

import numpy as np

from qlora_dist.data.pictures.keys import MARK_OPENING
from qlora_dist.data.render.chat.template import with_fixed_date
from qlora_dist.data.render.vocabulary import MarkedText, Tokens, Vocabulary

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

logger = logging.getLogger(__name__)

_SPECIMENS_KEPT = 6  # for each source
_LONGEST_TEXT = 500_000


class Specimen(TypedDict):
    """An example that is kept in the cache entry, with what a client would send for it."""

    priority: int  # the higher, the more worth keeping; two with the same are alike
    text: str
    ids: list[int]
    request: NotRequired[dict[str, Any]]  # for `apply_chat_template`; absent where no template is used
    prompt_length: NotRequired[int]  # of the part of `text` that the request must give


def pick_specimens(texts: list[MarkedText], tokens: Tokens, vocabulary: Vocabulary) -> list[Specimen]:
    """A few unlike examples, above all those with the newest added tokens, which are the easiest to lose."""
    ends = tokens.lengths.cumsum()
    places = np.flatnonzero(np.isin(tokens.ids, list(vocabulary.added_ids.values())))
    newest = np.zeros(len(texts), np.int64)
    np.maximum.at(newest, np.searchsorted(ends, places, side="right"), tokens.ids[places])
    picked: dict[int, Specimen] = {}
    for index in np.argsort(-newest, kind="stable").tolist():
        marked = texts[index]
        priority = 4 * int(newest[index]) + 2 * marked.has_tools + (not marked.text.isascii())
        if priority in picked or not marked.supervised or len(marked.text) > _LONGEST_TEXT:
            continue
        # A special token that the data spells out is text in training, on purpose and with a warning.
        # A picture's tokens are the processor's, and not the tokenizer's.
        if vocabulary.has_disguise(marked.text) or MARK_OPENING in marked.text:
            continue
        ids = tokens.ids[ends[index] - tokens.lengths[index] : ends[index]].tolist()
        picked[priority] = {"priority": priority, "text": marked.text, "ids": ids}
        if marked.request:
            request, prompt_length = marked.request()
            picked[priority]["request"] = request if _is_plain_json(request) else {}
            picked[priority]["prompt_length"] = prompt_length
        if len(picked) == _SPECIMENS_KEPT:
            break
    return list(picked.values())


def best_specimens(specimens: list[Specimen]) -> list[Specimen]:
    """The few to keep of those that a source's chunks gave. Of two that are alike, the earlier stays."""
    by_priority = {it["priority"]: it for it in reversed(specimens)}
    return [by_priority[priority] for priority in sorted(by_priority, reverse=True)[:_SPECIMENS_KEPT]]


def check_saved_tokenizer(
    folder: Path,
    specimens: list[Specimen],
    trained_with: "PreTrainedTokenizerBase",
    date: datetime.date,
    *,
    trust_remote_code: bool,
) -> str | None:
    """Logs the outcome, and returns a mismatch in words. It never raises, so it cannot cost a run its result."""
    if not specimens:
        logger.info("The data has no text that the saved tokenizer could be checked on.")
        return None
    from transformers import AutoTokenizer

    try:
        saved = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
        vocabulary = Vocabulary(trained_with)
        difference = next(filter(None, (_difference(it, saved, vocabulary, date) for it in specimens)), None)
    except Exception as error:
        difference = f"using it fails with {type(error).__name__}: {error}"
    if difference is None:
        logger.info(
            f"The saved tokenizer gives the ids that were trained on, in {len(specimens)} example(s)."
        )
        return None
    mismatch = (
        f"The tokenizer in {folder} does not give the ids that were trained on: {difference}. "
        "The trained weights are whole, but a server that uses this tokenizer will prompt them in another way."
    )
    logger.warning(mismatch)
    return mismatch


def _difference(
    specimen: Specimen, saved: "PreTrainedTokenizerBase", vocabulary: Vocabulary, date: datetime.date
) -> str | None:
    text, trained = specimen["text"], specimen["ids"]
    bare = text.removeprefix(vocabulary.bos) if vocabulary.adds_bos else text
    # A template spells out BOS, as some plain text does. For all other text, a server has the tokenizer add it.
    adds_own = "request" not in specimen and vocabulary.with_bos(bare) == text
    served = saved(bare if adds_own else text, add_special_tokens=adds_own, verbose=False)["input_ids"]
    if adds_own and served[len(trained) :] == [saved.eos_token_id]:
        served.pop()  # a tokenizer may add an EOS of its own
    # In training no token spans the start of an answer. A server, given the whole text, cannot know of that.
    if served not in (trained, _uncut(text, vocabulary)):
        return f"in an example, {_first_difference(trained, served, vocabulary, saved)}"

    request = specimen.get("request")
    if not request:
        return None
    template = with_fixed_date(saved.get_chat_template(tools=request["tools"]), date)
    served = saved.apply_chat_template(
        **request, chat_template=template, add_generation_prompt=True, return_dict=False
    )
    prompt = _uncut(text[: specimen["prompt_length"]], vocabulary)
    return (
        None if served == prompt else f"in a prompt, {_first_difference(prompt, served, vocabulary, saved)}"
    )


def _uncut(text: str, vocabulary: Vocabulary) -> list[int]:
    return vocabulary.encode([MarkedText(text, [], [])]).ids.tolist()


def _first_difference(
    trained: list[int], served: list[int], vocabulary: Vocabulary, saved: "PreTrainedTokenizerBase"
) -> str:
    place = next(n for n, (ours, theirs) in enumerate(zip_longest(trained, served)) if ours != theirs)
    return (
        f"from token {place + 1} on, training had {vocabulary.spellings(trained[place : place + 4])}, "
        f"and it gives {saved.convert_ids_to_tokens(served[place : place + 4])}"
    )


def _is_plain_json(value: object) -> bool:
    """False with a date, or a number such as 1.50, whose spelling would not survive the cache entry."""
    if isinstance(value, dict | list):
        return all(map(_is_plain_json, value.values() if isinstance(value, dict) else value))
    return type(value) in (str, int, float, bool, type(None))
