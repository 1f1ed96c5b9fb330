"""The console script: pick the command, and turn any failure into one message and an exit code."""

import difflib
import importlib
import logging
import os
import select
import socket
import sys
from importlib import metadata
from typing import NoReturn

from qlora_dist.errors import ExitCode, InputError
from qlora_dist.runtime import launch
from qlora_dist.runtime.failures import AlreadyReported, describe_failure
from qlora_dist.runtime.logs import logging_to_console
from qlora_dist.runtime.memory import prefer_huge_pages

logger = logging.getLogger(__name__)

COMMANDS = {
    "sft": "train on examples",
    "dpo": "train on pairs of a better and a worse answer",
    "kto": "train on answers labelled good or bad",
    "sweep": "train once for each combination of settings, and name the best",
    "inspect": "show the examples as the model will see them, and what is supervised",
    "plan": "say whether a run fits given hardware, and with which settings",
    "merge": "write a stand-alone model from an adapter, and check it",
    "export": "write a GGUF file and an Ollama Modelfile, and check them in llama.cpp",
    "convert": "print a config of Axolotl, LLaMA-Factory or TRL as ours",
    "rename": "copy an adapter under the names that its base's own class has",
    "evaluate": "measure loss, perplexity and scores on a data set",
    "generate": "answer prompts with the run's own template",
    "doctor": "check a machine, or every node of a job",
    "init": "write the launch scripts, configs and recipes into a folder",
}


def run(argv: list[str]) -> int:
    with logging_to_console():
        try:
            code = _dispatch(argv)
            if code == ExitCode.FINISHED:
                sys.stdout.flush()
            return code
        except AlreadyReported as failure:
            code = failure.code
        except (Exception, KeyboardInterrupt) as error:
            if isinstance(error, BrokenPipeError) and _is_closed_pipe(1):
                launch.record_exit(ExitCode.CLOSED_PIPE)
                return ExitCode.CLOSED_PIPE
            logger.debug("This process's own failure:", exc_info=error)
            described = describe_failure(error, f"rank {launch.rank()} on {socket.gethostname()}")
            code = described.code
            # Before the ranks have met, each finds the same fault in the settings.
            if code != ExitCode.BAD_INPUT or launch.local_rank() == 0:
                logger.error(described.message)
        launch.record_exit(code)
        return code


def _is_closed_pipe(descriptor: int) -> bool:
    """Whether its reader has gone, as `head` does."""
    poll = select.poll()
    poll.register(descriptor, select.POLLOUT)
    return any(events & (select.POLLERR | select.POLLHUP) for _, events in poll.poll(0))


def _dispatch(argv: list[str]) -> int:
    command = argv[0] if argv else "--help"
    if command in ("-h", "--help"):
        lines = "\n".join(f"  {name:<10}{job}" for name, job in COMMANDS.items())
        usage = "usage: qlora-dist COMMAND [--flag VALUE ...]\n       qlora-dist --version"
        print(f"{usage}\n\n{lines}\n\nEach command has its own --help.")
        return ExitCode.FINISHED
    if command == "--version":
        print(f"qlora-dist {metadata.version('qlora-dist')}")
        return ExitCode.FINISHED
    if command not in COMMANDS:
        close = (
            ["sft"] if command in ("train", "finetune") else difflib.get_close_matches(command, COMMANDS, n=1)
        )
        guess = f"Did you mean {close[0]}? " if close else ""
        raise InputError(f"{command} is not a command.", f"{guess}The commands are {', '.join(COMMANDS)}.")
    if command in ("sft", "dpo", "kto"):
        return importlib.import_module("qlora_dist.cli.training").main(argv[1:], command)
    return importlib.import_module(f"qlora_dist.cli.{command}").main(argv[1:])


def main(*prefix: str) -> NoReturn:
    prefer_huge_pages()
    try:
        code = int(run([*prefix, *sys.argv[1:]]))
    finally:
        # What is still buffered would fail once more as the interpreter ends, with a message and another code.
        for descriptor in filter(_is_closed_pipe, (1, 2)):
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    if code in (ExitCode.CRASHED, ExitCode.BAD_INPUT) and launch.world_size() > 1:
        # A process group whose peers are inside a collective would block the interpreter's shutdown.
        sys.stdout.flush()
        os._exit(code)
    sys.exit(code)
