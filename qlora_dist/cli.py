"""The command line: each command parses its flags, calls the library and prints. Heavy imports follow the parsing."""

import argparse
import dataclasses
import difflib
import functools
import json
import logging
import math
import os
import select
import socket
import sys
from dataclasses import dataclass
from importlib import metadata, resources
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from qlora_dist.api import measure, train
from qlora_dist.config.commands import (
    DATASET_PLACEHOLDER,
    GENERATE_SECTIONS,
    EvaluateSettings,
    ExportSettings,
    HardwareSettings,
    MergeSettings,
    RenameSettings,
    SweepSettings,
)
from qlora_dist.config.flags import FlagParser, flag, require_at_least, require_local_path, require_positive
from qlora_dist.config.parser import ParsedSettings, parse_settings
from qlora_dist.config.settings import build_settings_section
from qlora_dist.errors import ExitCode, InputError
from qlora_dist.runtime import launch
from qlora_dist.runtime.host_memory import prefer_huge_pages
from qlora_dist.runtime.launch import StopListener, unwinding_on_sigterm
from qlora_dist.runtime.logs import (
    AlreadyReported,
    describe_failure,
    escape_control_chars,
    logging_to_console,
    quiet_imports,
)

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from qlora_dist.data.cache import Example
    from qlora_dist.data.prepare import PreparedData
    from qlora_dist.models.source import ModelSource
    from qlora_dist.tools.doctor import Diagnosis
    from qlora_dist.tools.evaluate import Evaluation

logger = logging.getLogger(__name__)

_DESCRIPTIONS = {
    "sft": "Fine-tune a language model.",
    "dpo": "Train on pairs of a chosen and a rejected answer, by DPO, ORPO, SimPO and their kin.",
    "kto": "Train on answers that are labelled good or bad, by KTO.",
}

_SWEEP_HELP = (
    "Train once for each combination of --grid, each in a folder of output_dir, and name the best."
    " Run it again, and it goes on where it was."
)

_MERGE_HELP = "Write a stand-alone model from an adapter, on a CPU and a block at a time, and check it."

_EXPORT_HELP = (
    "Write a GGUF file and an Ollama Modelfile, and check the file in llama.cpp against the trained model."
)

_CONVERT_HELP = (
    "Print a config of Axolotl, LLaMA-Factory or TRL as ours. Exits 2 if it asks for what we don't do."
)

_RENAME_HELP = "Copy an adapter, with its tensors named as its base's own class names them."

_EVALUATE_HELP = (
    "Measure loss, perplexity and scores of a base model, an adapter or a merged model: on the held-out data if"
    " there is any, else on --dataset. Takes the flags of sft; those that only steer training have no effect."
)

_GENERATE_HELP = "Answer prompts with a base model, an adapter or a merged model, in the run's own template."

_DOCTOR_HELP = (
    "Check this machine or, under a launcher, every node of a job. Exits with 2 if it finds an error."
)

_INIT_HELP = (
    "Write the launch scripts, the accelerate and DeepSpeed configs and the recipes. Overwrites nothing."
)

_TEMPLATE_FOLDERS = ("launch", "accelerate_configs", "deepspeed_configs", "recipes")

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


def train_command(argv: list[str], objective: str) -> int:
    def parse() -> ParsedSettings:
        description = (
            f"{_DESCRIPTIONS[objective]} Run it again in the same output_dir, and it goes on where it was."
        )
        parsed = parse_settings(
            argv, command=objective, description=description, defaults={"objective": objective}
        )
        if (named := parsed.settings.objective.objective) != objective:
            raise InputError(
                f"--objective is {named}, and the command is {objective}.",
                f"Run `qlora-dist {named}`; or give --objective {objective}, and check --learning_rate.",
            )
        return parsed

    return train(parse).exit_code


def sweep_command(argv: list[str]) -> int:
    with StopListener().catching_signals() as listener:
        parse = functools.partial(
            parse_settings, argv, command="sweep", description=_SWEEP_HELP, extra=SweepSettings
        )
        whole = parse(defaults={"base_model": "-", "dataset": "-"})  # The grid may name these.
        with quiet_imports():
            from qlora_dist.tools.sweep import make_trial, reject_duplicate_trials

        trials = [make_trial(point, parse(overrides=point).settings) for point in whole.extra.points]
        reject_duplicate_trials(trials)
        launch.refuse_unconnected_processes()
        with quiet_imports():
            from qlora_dist.tools.sweep import check_trials, finish_sweep, run_trials

        if whole.extra.check:
            check_trials(trials)
            return ExitCode.FINISHED
        standings = run_trials(whole.settings, trials, listener, whole.config_file)
    return finish_sweep(whole.settings, standings)


@dataclass(frozen=True, kw_only=True)
class InspectSettings:
    """Inspect"""

    json: bool = flag(False, "Print one JSON object: the examples' ids and labels, and the summary.")
    limit: int = flag(3, "How many examples or pairs to show.")
    check: bool = flag(
        False, "Also refuse what training would, as far as that needs no device and no weights."
    )

    def __post_init__(self) -> None:
        require_at_least(self, 0, "limit")


def inspect_command(argv: list[str]) -> int:
    description = "Show the examples as the model will see them, and what is supervised. Loads no weights."
    parsed = parse_settings(argv, command="inspect", description=description, extra=InspectSettings)

    from qlora_dist.data.summary import dataset_warnings
    from qlora_dist.tools.dry_run import check_ahead, tokenise_ahead

    model, data = tokenise_ahead(parsed.settings, may_resume=parsed.extra.check)
    if parsed.extra.check:
        check_ahead(parsed.settings, model, data)
    count = min(parsed.extra.limit * (1 + data.train.has_pairs), len(data.train))
    examples = [data.train[index] for index in range(count)]
    if parsed.extra.json:
        listed = [_example_to_json(example, data, model) for example in examples]
        if "preferences" in data.summary:
            listed = [
                it | {"is_good": not is_bad} for it, is_bad in zip(listed, data.train.is_bad, strict=False)
            ]
        summary = {**data.summary, "warnings": list(dataset_warnings(data.summary))}
        print(json.dumps({"examples": listed, "summary": summary}))
    else:
        _print_examples(data, examples, model.tokenizer)
        if parsed.extra.check:
            print(
                "The flags and the data pass the check. Memory and output_dir are checked when the run starts."
            )
    return ExitCode.FINISHED


def _example_to_json(example: "Example", data: "PreparedData", model: "ModelSource") -> dict[str, object]:
    ids = [token if token >= 0 else model.config.image_token_id for token in example.input_ids.tolist()]
    images = {"images": paths} if (paths := _image_paths(example, data)) else {}
    return {"input_ids": ids, "labels": example.labels.tolist(), **images}


def _image_paths(example: "Example", data: "PreparedData") -> list[str]:
    return [str(path) for path in data.image_store.paths(example.input_ids)]


def _print_examples(
    data: "PreparedData", examples: list["Example"], tokenizer: "PreTrainedTokenizerBase"
) -> None:
    from rich.console import Console
    from rich.text import Text

    from qlora_dist.data.prepare import (
        CLOSE_MARK,
        OPEN_MARK,
        decode_supervised_spans,
        example_title,
        format_data_summary,
        histogram_lines,
    )

    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    # rich would exit with 1, the code of a crash.
    vars(console)["on_broken_pipe"] = lambda: sys.exit(ExitCode.CLOSED_PIPE)
    for index, example in enumerate(examples):
        counts = f"{len(example.input_ids):,} tokens, {data.train.supervised[index]:,} supervised"
        counts += (
            ", of the same conversation" if data.train.continues[index] and not data.train.has_pairs else ""
        )
        console.print(
            f"{example_title(data, index)}: {counts}, between {OPEN_MARK} and {CLOSE_MARK}", style="bold"
        )
        for path in _image_paths(example, data):
            console.print(f"Image: {escape_control_chars(path)}")
        shown = Text()
        for text, supervised in decode_supervised_spans(example, tokenizer):
            shown.append(
                f"{OPEN_MARK}{text}{CLOSE_MARK}" if supervised else text, "green" if supervised else "dim"
            )
        console.print(shown, end="\n" if shown.plain.endswith("\n") else "\n\n")
    console.print("Lengths in tokens", style="bold")
    console.print(
        "\n".join([*histogram_lines(data.summary["histogram"]), "", *format_data_summary(data.summary)])
    )


@dataclass(frozen=True, kw_only=True)
class PlanSettings(HardwareSettings):
    """Plan"""

    json: bool = flag(False, "Print one JSON object.")


def plan_command(argv: list[str]) -> int:
    description = (
        "Estimate a run's memory, disk and time. Given --max_length, it needs only the model's config."
    )
    parsed = parse_settings(
        argv,
        command="plan",
        description=description,
        extra=PlanSettings,
        defaults={"dataset": DATASET_PLACEHOLDER},
    )
    settings = parsed.settings
    if settings.data.max_length is None and settings.data.dataset == DATASET_PLACEHOLDER:
        raise InputError("The plan depends on the examples' length.", "Add --max_length, or --dataset.")

    with quiet_imports():
        from qlora_dist.memory.advice import plan_as_json, plan_as_text
        from qlora_dist.tools.plan import plan_run

    for note in parsed.notes:
        logger.info(note)
    forecast = plan_run(settings, parsed.extra)
    print(
        json.dumps(plan_as_json(forecast))
        if parsed.extra.json
        else escape_control_chars(plan_as_text(forecast))
    )
    return ExitCode.FINISHED


def merge_command(argv: list[str]) -> int:
    settings = build_settings_section(
        MergeSettings, FlagParser("merge", _MERGE_HELP, [MergeSettings]).from_argv(argv)
    )
    if launch.world_size() > 1:
        raise InputError("merge runs in one process.", "Start it without a launcher.")
    with quiet_imports():
        from qlora_dist.export.merge import run_merge

    with unwinding_on_sigterm():
        run_merge(settings)
    return ExitCode.FINISHED


def export_command(argv: list[str]) -> int:
    # llama.cpp spells its types in capitals.
    argv = [word.lower() if before == "--gguf_type" else word for before, word in pairwise(["", *argv])]
    settings = build_settings_section(
        ExportSettings, FlagParser("export", _EXPORT_HELP, [ExportSettings]).from_argv(argv)
    )
    if launch.world_size() > 1:
        raise InputError("export runs in one process.", "Start it without a launcher.")
    with quiet_imports():
        from qlora_dist.export.llama_cpp import find_llama_cpp

    tools = find_llama_cpp(settings.llama_cpp)
    with quiet_imports():
        from qlora_dist.export.gguf import run_export

    with unwinding_on_sigterm():
        run_export(settings, tools)
    return ExitCode.FINISHED


def convert_command(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="qlora-dist convert", description=_CONVERT_HELP)
    parser.add_argument("file", metavar="FILE.yaml", type=Path)
    parser.add_argument(
        "--objective", choices=["sft", "dpo", "kto"], help="TRL's command, which its file omits."
    )
    flags = parser.parse_args(argv)
    from qlora_dist.tools.convert import convert_config_file

    job = convert_config_file(flags.file.expanduser(), flags.objective)
    print(escape_control_chars(job.to_yaml()), end="")
    for caution in job.cautions:
        logger.warning(caution)
    if job.unsupported:
        listed = "".join(f"\n  {it}" for it in job.unsupported)
        raise InputError(
            f"The printed config would not train what {flags.file} does. Unsupported:{listed}",
            "Change those keys, or use the printed config if you can do without them.",
        )
    return ExitCode.FINISHED


def rename_command(argv: list[str]) -> int:
    settings = build_settings_section(
        RenameSettings, FlagParser("rename", _RENAME_HELP, [RenameSettings]).from_argv(argv)
    )
    if launch.world_size() > 1:
        raise InputError("rename runs in one process.", "Start it without a launcher.")
    with quiet_imports():
        from qlora_dist.export.merge import run_rename_adapter

    run_rename_adapter(settings)
    return ExitCode.FINISHED


def evaluate_command(argv: list[str]) -> int:
    parse = functools.partial(
        parse_settings, command="evaluate", description=_EVALUATE_HELP, extra=EvaluateSettings
    )
    silent = [*argv, "--print_config=false"]
    result, parsed = measure(
        lambda defaults, is_final: parse(argv if is_final else silent, defaults=defaults)
    )
    if launch.rank() == 0:
        print(_format_evaluation_json(result) if parsed.extra.json else _format_evaluation_text(result))
    if not math.isfinite(result.eval_loss):
        logger.warning("The loss isn't finite. Try a wider --dtype, or an earlier checkpoint.")
        return ExitCode.DIVERGED
    if (gate := parsed.settings.run.max_eval_loss) is not None and result.eval_loss > gate:
        logger.warning(f"The loss is above --max_eval_loss, which is {gate}.")
        return ExitCode.FAILED_GATE
    return ExitCode.FINISHED


def _format_evaluation_json(result: "Evaluation") -> str:
    fields = dataclasses.asdict(result)
    return json.dumps(
        fields | {name: None for name in ("eval_loss", "perplexity") if not math.isfinite(fields[name])}
    )


def _format_evaluation_text(result: "Evaluation") -> str:
    rows = f", over {result.scored_rows:,} rows" if result.scored_rows else ""
    scores = "".join(
        f"\n{name}: {it:.4f}{'' if '/' in name or name == 'kl' else rows}."
        for name, it in result.eval_metrics.items()
    )
    if result.objective != "sft":
        count = (
            f"{result.examples // 2:,} pairs" if result.objective == "dpo" else f"{result.examples:,} answers"
        )
        count += ", held out" * result.held_out
        return f"Loss {result.eval_loss:.4f} by {result.objective}, over {count}.{scores}"
    return (
        f"Loss {result.eval_loss:.4f}, perplexity {result.perplexity:.3f}, over {result.supervised_tokens:,}"
        f" supervised tokens of {result.examples:,} {'held-out ' if result.held_out else ''}examples.{scores}"
    )


def generate_command(argv: list[str]) -> int:
    # Of a repeated flag only the last counts, and here that would lose an image.
    if sum(word.partition("=")[0] == "--image" for word in argv) > 1:
        raise InputError("--image is given more than once.", "Give a list, as in --image [a.png,b.png].")
    given = FlagParser("generate", _GENERATE_HELP, GENERATE_SECTIONS).from_argv(argv)
    model, prompts, decoding = (build_settings_section(part, given) for part in GENERATE_SECTIONS)
    with quiet_imports():
        from qlora_dist.tools.generate import run_generation

    as_json = decoding.json or prompts.dataset is not None
    is_read = True

    def is_wanted() -> bool:
        return is_read

    for answer in run_generation(model, prompts, decoding, is_wanted):
        if launch.rank() == 0 and is_read:
            try:
                print(json.dumps(answer.to_json(), default=str) if as_json else answer.answer, flush=True)
            except BrokenPipeError:
                is_read = False  # The ranks must end together.
    return ExitCode.FINISHED if is_read else ExitCode.CLOSED_PIPE


@dataclass(frozen=True, kw_only=True)
class DoctorSettings:
    """Doctor"""

    output_dir: str = flag("output", "Where the run will go.", is_path=True)
    cache_dir: str | None = flag(
        None, "Where tokens will be cached. Default: beside Hugging Face's cache.", is_path=True
    )
    timeout: float = flag(120.0, "Seconds to wait for the other ranks.")
    json: bool = flag(False, "Print one JSON object.")

    def __post_init__(self) -> None:
        require_positive(self, "timeout")


def doctor_command(argv: list[str]) -> int:
    flags = build_settings_section(
        DoctorSettings, FlagParser("doctor", _DOCTOR_HELP, [DoctorSettings]).from_argv(argv)
    )
    with quiet_imports():
        from qlora_dist.tools.doctor import run_doctor

    def show(report: "Diagnosis") -> None:
        print(report.to_json() if flags.json else escape_control_chars(report.to_text()), flush=True)

    return run_doctor(Path(flags.output_dir), flags.cache_dir, flags.timeout, show)


def init_command(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="qlora-dist init", description=_INIT_HELP)
    parser.add_argument("folder", metavar="DIR", nargs="?", default=".", help="Default: this folder.")
    given = parser.parse_args(argv).folder
    require_local_path("DIR", given)
    target = Path(given).expanduser()

    written, differing = 0, []
    for folder in _TEMPLATE_FOLDERS:
        for source in (resources.files("qlora_dist") / "templates" / folder).iterdir():
            if not source.is_file():
                continue
            path, content = target / folder / source.name, source.read_bytes()
            try:
                if _write_if_absent(path, content):
                    written += 1
                elif not path.is_file() or path.read_bytes() != content:
                    differing.append(path)
            except OSError as error:
                raise InputError(
                    f"Can't write {path}: {error.strerror}.", "Give a folder that you may write to."
                ) from None
    print(
        escape_control_chars(
            f"Wrote {written} files to {', '.join(f'{target / folder}/' for folder in _TEMPLATE_FOLDERS)}."
        )
    )
    for path in sorted(differing):
        print(
            escape_control_chars(
                f"Kept {path}, which differs from this release's. Remove it to get that one."
            )
        )
    return ExitCode.FINISHED


def _write_if_absent(path: Path, content: bytes) -> bool:
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        path.touch(0o777 if content.startswith(b"#!") else 0o666, exist_ok=False)
    except FileExistsError:
        return False
    path.write_bytes(content)
    return True


def run(argv: list[str]) -> int:
    with logging_to_console():
        try:
            code = _dispatch_command(argv)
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


def _dispatch_command(argv: list[str]) -> int:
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
        return train_command(argv[1:], command)
    handlers = {
        "sweep": sweep_command,
        "inspect": inspect_command,
        "plan": plan_command,
        "merge": merge_command,
        "export": export_command,
        "convert": convert_command,
        "rename": rename_command,
        "evaluate": evaluate_command,
        "generate": generate_command,
        "doctor": doctor_command,
        "init": init_command,
    }
    return handlers[command](argv[1:])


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
