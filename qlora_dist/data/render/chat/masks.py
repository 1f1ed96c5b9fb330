"""A conversation as one or several texts, with the answers marked."""

from collections import Counter
from collections.abc import Iterable
from functools import cached_property

from qlora_dist.data.render.chat import reasoning
from qlora_dist.data.render.chat.completeness import check_answer, missing_context
from qlora_dist.data.render.chat.notes import MISSING, UNREAD, refuse_losses
from qlora_dist.data.render.chat.template import ChatTemplate, Tools, map_leaves
from qlora_dist.data.render.chat.transcript import Transcript, ending_in_answer, is_as_inferred
from qlora_dist.data.render.chat.turn_markers import TurnMarkers
from qlora_dist.data.render.chat.turns import Rendering, Span
from qlora_dist.data.render.vocabulary import MarkedText, Vocabulary
from qlora_dist.data.rows.conversation import Conversation
from qlora_dist.data.rows.messages import Message
from qlora_dist.data.rows.values import MAX_ROW_CHARACTERS, BadRow

# For the exact context each answer's prompt is rendered, so the work grows with the square of their number.
MAX_EXACT_ANSWERS = 250
_ANSWERS_TRIED = 8


class ChatMasker:
    """Marks conversations in one template, with one set of its variables.

    Unless it `is_strict`, as for the runs of earlier releases, what the template loses of a row is only counted.
    """

    def __init__(
        self, template: ChatTemplate, vocabulary: Vocabulary, *, exact_context: bool | None, is_strict: bool
    ) -> None:
        self.template = template
        self.markers = TurnMarkers(template, vocabulary)
        self._vocabulary = vocabulary
        self._exact_context = exact_context
        self._is_strict = is_strict

    def mark(
        self, conversation: Conversation, *, answers_only: bool, notes: Counter[str]
    ) -> list[MarkedText]:
        """The conversation's examples: one, unless the context is to be exact and the template rewrites turns."""
        answers = [index for index, learn in enumerate(conversation.learn) if learn]
        whole = self._render(conversation)
        if self._exact_context and len(answers) > MAX_EXACT_ANSWERS:
            # It stays one example if the template leaves its first answers as they were written.
            (transcript, _), *others = self._exact_examples(whole, [*answers[:_ANSWERS_TRIED], answers[-1]])
            if others:
                raise _too_much(f"has {len(answers):,} answers, over the limit of {MAX_EXACT_ANSWERS}")
            examples = [(transcript, answers)]
        elif self._exact_context:
            examples = self._exact_examples(whole, answers)
        else:
            examples = [(self._one_example(whole, answers, answers_only), answers)]

        findings = [UNREAD + name for name in self.template.unread_variables]
        for transcript, learned in examples:
            self._check(transcript, learned, whole, conversation.learn, findings)
        if self._is_strict:
            refuse_losses(findings, self.template, may_rewrite=self._exact_context is False)
        for finding in findings:
            notes[finding] += 1
        return [
            self._marked(transcript, learned, whole, None if answers_only else conversation.context_only)
            for transcript, learned in examples
        ]

    def prompt(self, conversation: Conversation) -> MarkedText:
        """The text that asks for the conversation's next answer, to be tokenised as in training."""
        rendering = self._render(conversation, as_prompt=True)
        turns = [] if self._exact_context else rendering.turns().values()
        return MarkedText(rendering.text, [], self._cuts(rendering.text, turns))

    def _one_example(self, whole: Rendering, answers: list[int], answers_only: bool) -> Transcript:
        """The conversation as the template renders it, unless that would spoil the last answer."""
        # What follows the last answer can be left out only if it is not learned.
        may_end_there = answers and (answers_only or answers[-1] + 1 == len(whole.messages))
        if answers and not is_as_inferred(whole, answers[-1]) and may_end_there:
            return ending_in_answer(whole.up_to(answers[-1]))
        return Transcript(whole.text, whole, {})

    def _exact_examples(self, whole: Rendering, answers: list[int]) -> list[tuple[Transcript, list[int]]]:
        """Texts and the answers learned in each. An answer joins a later text that holds it unchanged."""
        examples: list[tuple[Transcript, list[int]]] = []
        if self._is_strict and answers and answers[-1] + 1 < len(whole.messages):
            examples.append((Transcript(whole.text, whole, {}), []))  # What follows the last answer may stay.
        for index in reversed(answers):
            own = ending_in_answer(whole.up_to(index))
            start, end = own.last_turn[index]
            written = self.markers.without_final_closing(own.text[:end])
            for later, learned in examples:
                if later.text.startswith(written) and later.turns[index] == (start, len(written)):
                    learned.insert(0, index)
                    break
            else:
                examples.insert(0, (own, [index]))
                if sum(len(it.text) for it, _ in examples) > MAX_ROW_CHARACTERS:
                    raise _too_much(f"gives examples over the limit of {MAX_ROW_CHARACTERS:,} characters")
        return [it for it in examples if it[1]]

    def _check(
        self,
        transcript: Transcript,
        learned: list[int],
        whole: Rendering,
        learn: list[bool],
        findings: list[str],
    ) -> None:
        """Refuses an answer that is not whole, and notes all else that the text lacks or adds."""
        text, messages = transcript.text, whole.messages
        for index in learned:
            start, end = transcript.turns[index]
            check_answer(messages[index], text[start:end], index)
            if not reasoning.reasoning_of(messages[index]):
                continue
            if not reasoning.shows_reasoning(text[start:end], messages[index]):
                findings.append("reasoning_dropped")
            elif self.template.thinking_switch or reasoning.closes_reasoning(text[:start]):
                findings.append("reasoning_while_off")
            elif self.template.ignores_reasoning and reasoning.CLOSE_TAG not in messages[index]["content"]:
                findings.append("reasoning_inlined")
        if "reasoning_dropped" not in findings and not transcript.history.other_context.isdisjoint(learned):
            findings.append("other_context")
        shown = messages if transcript.history is whole else messages[: learned[-1] + 1]
        for what in missing_context(text, transcript.turns, shown, learn, whole.tools):
            if MISSING + what not in findings:  # once for the row, however many examples it gives
                findings.append(MISSING + what)

    def _marked(
        self, transcript: Transcript, learned: list[int], whole: Rendering, all_but: list[int] | None
    ) -> MarkedText:
        """Supervises the `learned` answers, or else the whole text with the exception of `all_but`."""
        text, turns = transcript.text, transcript.turns
        if all_but is None:
            spans = [turns[index] for index in learned]
        else:
            edges = [edge for index in all_but for edge in turns[index]]
            spans = list(zip([0, *edges[1::2]], [*edges[::2], len(text)], strict=True))
        cuts = self._cuts(text, spans if self._exact_context else turns.values())

        def request() -> tuple[dict[str, object], int]:
            if not learned or learned[-1] in transcript.history.other_context:
                return {}, 0
            prompt_length = turns[learned[-1]][0] - len(self.markers.missing_header)
            return self.template.request(whole.messages[: learned[-1]], whole.tools), prompt_length

        answers = [turns[index] for index in learned]
        return MarkedText(text, spans, cuts, request, has_tools=bool(whole.tools), answers=answers)

    def _cuts(self, text: str, turns: Iterable[Span]) -> list[int]:
        cuts = set()
        for start, end in turns:
            cuts.add(start)
            # An added token ends a piece by itself, and may swallow the whitespace after it.
            if end < len(text) and not text.endswith(self._whole_endings, 0, end):
                cuts.add(end)
        return sorted(cuts)

    @cached_property
    def _whole_endings(self) -> tuple[str, ...]:
        text, call = self.markers.text, self.markers.call
        endings = (self._vocabulary.eos, text.last, text.earlier, call.last, call.earlier)
        return tuple(it for it in endings if it in self._vocabulary.added_ids)

    def _render(self, conversation: Conversation, *, as_prompt: bool = False) -> Rendering:
        messages = [self._prepared(message) for message in conversation.messages]
        tools: Tools = conversation.tools and map_leaves(conversation.tools, self._vocabulary.disguise_leaf)
        self.template.check_nothing_dropped(messages, tools, as_prompt=as_prompt)
        return Rendering(self.template, self.markers, messages, tools, as_prompt=as_prompt)

    def _prepared(self, message: Message) -> Message:
        """With its control tokens disguised, and its reasoning where the template looks for it."""
        content = message["content"]
        # The template adds the end of the turn, and one is enough.
        while message["role"] == "assistant" and content.rstrip().endswith(self._whole_endings):
            content = content.rstrip()
            content = content.removesuffix(next(filter(content.endswith, self._whole_endings)))
        has_fields = len(message) > 2
        if has_fields:
            message = map_leaves(message, self._vocabulary.disguise_leaf)
        message = {**message, "content": self._vocabulary.disguise(content)}
        if message["role"] != "assistant":
            return message
        if has_fields:
            message = reasoning.with_every_reasoning_key(message)
        if reasoning.CLOSE_TAG in content and self.template.needs_reasoning_field:
            is_opened = reasoning.opens_reasoning(self.markers.prefill)
            message = reasoning.with_reasoning_field(message, is_opened=is_opened)
        return message


def _too_much(what: str) -> BadRow:
    return BadRow(
        f"The chat template rewrites earlier turns, so each answer needs its own example. The conversation {what}.",
        "Split it into several rows, or learn the turns as rewritten with --exact_context false.",
    )
