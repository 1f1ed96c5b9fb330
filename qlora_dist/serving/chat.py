"""`chat`: a streamed conversation in the terminal, with a switch between the base and the adapter."""

import contextlib
import importlib
import io
import logging
import re
import signal
import sys
from collections.abc import Iterator
from typing import TextIO

from qlora_dist.config.commands import InferenceModelSettings
from qlora_dist.config.serving import ChatSettings, ConversationSettings
from qlora_dist.data.parse.messages import Message
from qlora_dist.errors import ExitCode, InputError
from qlora_dist.generation.sampling import Request, sample_seeds
from qlora_dist.generation.scheduler import Scheduler
from qlora_dist.runtime.launch import noting_signals
from qlora_dist.runtime.logs import escape_control_chars
from qlora_dist.serving.choices import Choice, ReplySplitter
from qlora_dist.serving.model import ServedModel, load_served_model
from qlora_dist.serving.prompts import PromptTooLong

logger = logging.getLogger(__name__)

_HELP = "/base and /adapter switch the model, /clear starts anew, and /exit leaves. Ctrl-C stops a reply."


def run_chat(
    located: InferenceModelSettings, asked: ConversationSettings, settings: ChatSettings
) -> ExitCode:
    """Answers each line of standard input. From a pipe, the first line that is refused ends it."""
    is_terminal = sys.stdin.isatty()
    if isinstance(sys.stdin, io.TextIOWrapper):
        # A byte that is no text is then refused with its line.
        sys.stdin.reconfigure(errors="surrogateescape")
    with (
        load_served_model(located, asked, batch_size=1) as model,
        contextlib.closing(_Conversation(model, settings)) as conversation,
    ):
        if is_terminal:
            logger.info(_HELP)
        if not model.prompts.takes_conversations:
            logger.info(
                "This model has no chat template, or wasn't trained in it, so each prompt stands alone."
            )
        for line in _typed_lines(conversation) if is_terminal else sys.stdin:
            if line.strip() in ("/exit", "/quit"):
                break
            try:
                is_interrupted = conversation.take(line.rstrip("\r\n"))
            except InputError as error:
                if not is_terminal:
                    raise
                logger.error(str(error))
                continue
            if is_interrupted and not is_terminal:
                return ExitCode.STOPPED
    return ExitCode.FINISHED


def _typed_lines(conversation: "_Conversation") -> Iterator[str]:
    with contextlib.suppress(ImportError):
        importlib.import_module("readline")  # It gives input() editing and a history.
    while True:
        try:
            yield input(f"{conversation.speaker}> " if sys.stdout.isatty() else "")
        except KeyboardInterrupt:
            print("\n/exit or Ctrl-D leaves.", file=sys.stderr)
        except EOFError:
            print(file=sys.stderr)
            return


class _Conversation:
    """The messages so far, and the scheduler, whose KV cache keeps them from one reply to the next."""

    def __init__(self, model: ServedModel, settings: ChatSettings) -> None:
        self.speaker = "adapter" if model.has_adapter else "model"
        self._model = model
        self._settings = settings
        self._messages: list[Message] = []
        self._prompts_so_far: list[list[int]] = []
        self._weights = contextlib.ExitStack()
        self._scheduler: Scheduler | None = None

    def take(self, line: str) -> bool:
        """Runs a command or answers a message. Returns whether Ctrl-C stopped the reply."""
        command = line.strip()
        if command in ("/base", "/adapter"):
            if not self._model.has_adapter:
                raise InputError("There is no adapter to switch.", "Start chat with --adapter.")
            self.close()
            self.speaker = command[1:]
        elif command == "/clear":
            self._messages = []
        elif command == "/help":
            logger.info(_HELP)
        elif re.fullmatch("/[a-z]+", command):
            raise InputError(f"{command} is not a command.", _HELP)
        elif command:
            with noting_signals(signal.SIGINT) as interrupts:
                self._reply(line, interrupts)
            return bool(interrupts)
        return False

    def close(self) -> None:
        self._scheduler = None
        self._weights.close()

    def _open_scheduler(self) -> Scheduler:
        if self._scheduler is None:
            if self.speaker == "base":
                self._weights.enter_context(self._model.engine.adapter_disabled())
            self._scheduler = self._weights.enter_context(self._model.engine.open_scheduler())
        return self._scheduler

    def _reply(self, line: str, interrupts: list[int]) -> None:
        encoder, settings = self._model.prompts, self._settings
        messages = [*self._messages, {"role": "user", "content": line}]
        try:
            prompt = encoder.encode_messages(messages)
        except PromptTooLong as error:
            raise InputError(
                f"With this message the conversation outgrows the context. {error.cause}",
                "Type /clear to start anew, or send less.",
            ) from None
        self._prompts_so_far.append(prompt.ids)  # The same question gets another sample each time.
        seed = sample_seeds(settings.seed, self._prompts_so_far)[-1]
        room = min(settings.max_new_tokens, encoder.max_length - len(prompt.ids))
        request = Request(prompt.ids, room, settings.temperature, settings.top_p, seed)
        choice = Choice(0, request, self._model.tokenizer, ReplySplitter(prompt.text))
        scheduler = self._open_scheduler()
        scheduler.add(request)
        content = reasoning = ""
        while not choice.finish_reason:
            if interrupts:
                scheduler.abort(request)
            scheduler.step()
            part = choice.read_update().part
            ends_reasoning = (
                (reasoning or part.reasoning) and not content and (part.content or choice.finish_reason)
            )
            _show(part.reasoning + ("\n" if ends_reasoning else ""), sys.stderr)
            _show(part.content, sys.stdout)
            content, reasoning = content + part.content, reasoning + part.reasoning
        _show("\n", sys.stdout)
        if choice.finish_reason == "length":
            limit = "--max_new_tokens" if room == settings.max_new_tokens else "the end of the context"
            logger.warning(f"The reply was cut at {limit}.")
        if encoder.takes_conversations and content.strip():
            thought = {"reasoning_content": reasoning} if reasoning else {}
            self._messages = [*messages, {"role": "assistant", "content": content, **thought}]


def _show(text: str, stream: TextIO) -> None:
    encoding = stream.encoding or "utf-8"
    stream.write(escape_control_chars(text).encode(encoding, "backslashreplace").decode(encoding))
    stream.flush()
