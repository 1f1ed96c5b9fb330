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
from collections.abc import Callable, Sequence
from importlib import metadata, resources
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from qlora_dist.api import measure, train
from qlora_dist.config.commands import (
    DATASET_PLACEHOLDER,
    GENERATE_SECTIONS,
    DoctorSettings,
    EvaluateSettings,
    ExportSettings,
    InferenceModelSettings,
    InspectSettings,
    MergeSettings,
    PlanSettings,
    RenameSettings,
    SweepSettings,
)
from qlora_dist.config.flags import require_local_path
from qlora_dist.config.objective import OBJECTIVE_TRAITS
from qlora_dist.config.parser import (
    REQUIRED_FLAG_PLACEHOLDERS,
    ParsedSettings,
    parse_settings,
    sections_from_argv,
)
from qlora_dist.config.serving import ChatSettings, ConversationSettings, ServeSettings
from qlora_dist.errors import ExitCode, InputError
from qlora_dist.eval.task_scores import TaskEvaluation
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
    from qlora_dist.tools.doctor import Diagnosis
    from qlora_dist.tools.evaluate import Evaluation

logger = logging.getLogger(__name__)

_TEMPLATE_FOLDERS = ("launch", "accelerate_configs", "deepspeed_configs", "recipes")


def main(*prefix: str) -> NoReturn:
    """The console script's entry point. `prefix` is the command, for `python -m qlora_dist.sft` and the like."""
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


def run(argv: list[str]) -> int:
    """Run one command, and turn any failure into one message and an exit code."""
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
    """Whether the reader of a file descriptor has gone, as `head` does."""
    poll = select.poll()
    poll.register(descriptor, select.POLLOUT)
    return any(events & (select.POLLERR | select.POLLHUP) for _, events in poll.poll(0))


def _dispatch_command(argv: list[str]) -> int:
    command = argv[0] if argv else "--help"
    if command in ("-h", "--help"):
        lines = "\n".join(f"  {name:<10}{summary}" for name, (_, summary) in COMMANDS.items())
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
    handler, _ = COMMANDS[command]
    return handler(argv[1:])


def train_command(objective: str, argv: list[str]) -> int:
    """Run the training command that is named after `objective`."""
    summary = OBJECTIVE_TRAITS[objective].description
    description = f"{summary} Run it again in the same output_dir, and it goes on where it was."

    def parse() -> ParsedSettings:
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
    description = (
        "Train once for each combination of --grid, each in a folder of output_dir, and name the best."
        " Run it again, and it goes on where it was."
    )
    parse = functools.partial(
        parse_settings, argv, command="sweep", description=description, extra=SweepSettings
    )
    with StopListener().catching_signals() as listener:
        sweep = parse(defaults=REQUIRED_FLAG_PLACEHOLDERS)  # The grid may name the model and the data.
        trials = sweep.extra.build_trials(lambda point: parse(overrides=point).settings)
        launch.refuse_unconnected_processes()
        with quiet_imports():
            from qlora_dist.tools.sweep import check_trials, finish_sweep, run_trials

        if sweep.extra.check:
            check_trials(trials)
            return ExitCode.FINISHED
        table = run_trials(sweep.settings, trials, listener, sweep.config_file)
    return finish_sweep(sweep.settings, table)


def inspect_command(argv: list[str]) -> int:
    description = (
        "Show the examples as the model will see them, and what is supervised. Only grpo loads weights."
    )
    parsed = parse_settings(argv, command="inspect", description=description, extra=InspectSettings)

    from qlora_dist.tools.inspect import run_inspect

    run_inspect(parsed.settings, parsed.extra)
    return ExitCode.FINISHED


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
        from qlora_dist.tools.plan import plan_as_json, plan_as_text, plan_run

    for note in parsed.notes:
        logger.info(note)
    plan = plan_run(settings, parsed.extra)
    print(json.dumps(plan_as_json(plan)) if parsed.extra.json else escape_control_chars(plan_as_text(plan)))
    return ExitCode.FINISHED


def merge_command(argv: list[str]) -> int:
    description = "Write a stand-alone model from an adapter, on a CPU and a block at a time, and check it."
    [settings] = _parse_for_one_process(argv, "merge", description, [MergeSettings])
    with quiet_imports():
        from qlora_dist.export.merge import run_merge

    with unwinding_on_sigterm():
        run_merge(settings)
    return ExitCode.FINISHED


def export_command(argv: list[str]) -> int:
    description = (
        "Write a GGUF file and an Ollama Modelfile, and check them in llama.cpp against the trained model."
    )
    # llama.cpp spells its types in capitals.
    argv = [word.lower() if before == "--gguf_type" else word for before, word in pairwise(["", *argv])]
    [settings] = _parse_for_one_process(argv, "export", description, [ExportSettings])
    with quiet_imports():
        from qlora_dist.export.gguf import run_export
        from qlora_dist.export.llama_cpp import find_llama_cpp

    tools = find_llama_cpp(settings.llama_cpp)
    with unwinding_on_sigterm():
        run_export(settings, tools)
    return ExitCode.FINISHED


def convert_command(argv: list[str]) -> int:
    description = (
        "Print a config of Axolotl, LLaMA-Factory or TRL as ours. Exits 2 if it asks for what we don't do."
    )
    parser = argparse.ArgumentParser(prog="qlora-dist convert", description=description)
    parser.add_argument("file", metavar="FILE.yaml", type=Path)
    parser.add_argument(
        "--objective", choices=list(OBJECTIVE_TRAITS), help="TRL's command, which its file omits."
    )
    flags = parser.parse_args(argv)
    from qlora_dist.tools.convert.command import convert_config_file, format_converted_config

    conversion = convert_config_file(flags.file.expanduser(), flags.objective)
    print(escape_control_chars(format_converted_config(conversion)), end="")
    for caution in conversion.cautions:
        logger.warning(caution)
    if conversion.unsupported:
        listed = "".join(f"\n  {it}" for it in conversion.unsupported)
        raise InputError(
            f"The printed config would not train what {flags.file} does. Unsupported:{listed}",
            "Change those keys, or use the printed config if you can do without them.",
        )
    return ExitCode.FINISHED


def rename_command(argv: list[str]) -> int:
    description = "Copy an adapter, with its tensors named as its base's own class names them."
    [settings] = _parse_for_one_process(argv, "rename", description, [RenameSettings])
    with quiet_imports():
        from qlora_dist.export.merge import run_rename_adapter

    run_rename_adapter(settings)
    return ExitCode.FINISHED


def _parse_for_one_process(
    argv: list[str], command: str, description: str, sections: Sequence[type]
) -> list[Any]:
    """The settings of a command that refuses a launcher."""
    settings = sections_from_argv(argv, command, description, sections)
    if launch.world_size() > 1:
        raise InputError(f"{command} runs in one process.", "Start it without a launcher.")
    return settings


def evaluate_command(argv: list[str]) -> int:
    description = (
        "Measure loss, perplexity and scores of a base model, an adapter or a merged model: on the held-out data if"
        " there is any, else on --dataset; or on --tasks of lm-evaluation-harness, beside its base."
        " Takes the flags of sft; those that only steer training have no effect."
    )
    parse = functools.partial(
        parse_settings, command="evaluate", description=description, extra=EvaluateSettings
    )
    silent = [*argv, "--print_config=false"]
    result, parsed = measure(
        lambda defaults, is_final: parse(argv if is_final else silent, defaults=defaults)
    )
    if isinstance(result, TaskEvaluation):
        if launch.rank() == 0:
            print(
                json.dumps(result.to_json()) if parsed.extra.json else escape_control_chars(result.to_text())
            )
        return ExitCode.FINISHED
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


def _is_score(name: str) -> bool:
    return not ("/" in name or name in ("kl", "retain_kl") or name.endswith("_loss"))


def _format_evaluation_text(result: "Evaluation") -> str:
    rows = f", over {result.scored_rows:,} rows" if result.scored_rows else ""
    ranges = {name: f" (95% interval {it[0]:.4f} to {it[1]:.4f})" for name, it in result.intervals.items()}
    scores = "".join(
        f"\n{name}: {it:.4f}{ranges.get(name, '')}{rows if _is_score(name) else ''}."
        for name, it in result.eval_metrics.items()
    )
    scores += f"\n{result.classification.floor}" if result.classification else ""
    scores += "".join(f"\nThe teacher's {name}: {it:.4f}." for name, it in result.teacher_metrics.items())
    traits, loss = OBJECTIVE_TRAITS[result.objective], f"{result.eval_loss:.4f}"
    count = result.examples // 2 if traits.has_pairs else result.examples
    data = f"{count:,} {'held-out ' * result.held_out}{traits.rows}"
    if traits.has_rewards:
        return f"Greedy completions of {data}.{scores}"
    if traits.has_teacher:
        return f"Divergence from the teacher: {loss} nats for each token, over the answers to {data}.{scores}"
    if traits.imitates:
        tokens = f"{result.supervised_tokens:,} supervised tokens"
        return f"Loss {loss}, perplexity {result.perplexity:.3f}, over {tokens} of {data}.{scores}"
    return f"Loss {loss} by {result.objective}, over {count:,} {traits.rows}{', held out' * result.held_out}.{scores}"


def generate_command(argv: list[str]) -> int:
    # Of a repeated flag only the last counts, and here that would lose an image.
    if sum(word.partition("=")[0] == "--image" for word in argv) > 1:
        raise InputError("--image is given more than once.", "Give a list, as in --image [a.png,b.png].")
    description = (
        "Complete prompts with a base model, an adapter or a merged model, in the run's own template."
    )
    model, prompts, decoding, job = sections_from_argv(argv, "generate", description, GENERATE_SECTIONS)
    with quiet_imports():
        from qlora_dist.tools.generate.command import run_generation

    as_json = decoding.json or prompts.dataset is not None or decoding.num_samples > 1 or job.metrics
    is_read = True

    def is_wanted() -> bool:
        return is_read

    for answer in run_generation(model, prompts, decoding, job, goes_on=is_wanted):
        if launch.rank() == 0 and is_read and job.output is None:
            try:
                line = answer.to_json()
                print(json.dumps(line, default=str) if as_json else line["answer"], flush=True)
            except BrokenPipeError:
                is_read = False  # The ranks must end together.
    return ExitCode.FINISHED if is_read else ExitCode.CLOSED_PIPE


def serve_command(argv: list[str]) -> int:
    description = "Serve OpenAI's API over a base model, an adapter or a merged model, as it was trained."
    sections = (InferenceModelSettings, ConversationSettings, ServeSettings)
    settings = _parse_for_one_process(argv, "serve", description, sections)
    launch.refuse_unconnected_processes()
    with unwinding_on_sigterm():
        with quiet_imports():
            from qlora_dist.serving.server import run_server

        run_server(*settings)
    return ExitCode.FINISHED


def chat_command(argv: list[str]) -> int:
    description = "Talk to a base model, an adapter or a merged model in the terminal."
    sections = (InferenceModelSettings, ConversationSettings, ChatSettings)
    settings = _parse_for_one_process(argv, "chat", description, sections)
    launch.refuse_unconnected_processes()
    with quiet_imports():
        from qlora_dist.serving.chat import run_chat

    return run_chat(*settings)


def doctor_command(argv: list[str]) -> int:
    description = (
        "Check this machine or, under a launcher, every node of a job. Exits with 2 if it finds an error."
    )
    [flags] = sections_from_argv(argv, "doctor", description, [DoctorSettings])
    with quiet_imports():
        from qlora_dist.tools.doctor import run_doctor

    def print_report(report: "Diagnosis") -> None:
        print(report.to_json() if flags.json else escape_control_chars(report.to_text()), flush=True)

    return run_doctor(Path(flags.output_dir), flags.cache_dir, flags.timeout, print_report)


def init_command(argv: list[str]) -> int:
    description = (
        "Write the launch scripts, the accelerate and DeepSpeed configs and the recipes. Overwrites nothing."
    )
    parser = argparse.ArgumentParser(prog="qlora-dist init", description=description)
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
    folders = ", ".join(f"{target / folder}/" for folder in _TEMPLATE_FOLDERS)
    print(escape_control_chars(f"Wrote {written} files to {folders}."))
    for path in sorted(differing):
        note = f"Kept {path}, which differs from this release's. Remove it to get that one."
        print(escape_control_chars(note))
    return ExitCode.FINISHED


def _write_if_absent(path: Path, content: bytes) -> bool:
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        path.touch(0o777 if content.startswith(b"#!") else 0o666, exist_ok=False)
    except FileExistsError:
        return False
    path.write_bytes(content)
    return True


# Each command's function, and its line in `qlora-dist --help`.
COMMANDS: dict[str, tuple[Callable[[list[str]], int], str]] = {
    **{name: (functools.partial(train_command, name), it.summary) for name, it in OBJECTIVE_TRAITS.items()},
    "sweep": (sweep_command, "train once for each combination of settings, and name the best"),
    "inspect": (inspect_command, "show the examples as the model will see them, and what is supervised"),
    "plan": (plan_command, "say whether a run fits given hardware, and with which settings"),
    "merge": (merge_command, "write a stand-alone model from an adapter, and check it"),
    "export": (export_command, "write a GGUF file and an Ollama Modelfile, and check them in llama.cpp"),
    "convert": (convert_command, "print a config of Axolotl, LLaMA-Factory or TRL as ours"),
    "rename": (rename_command, "copy an adapter under the names that its base's own class has"),
    "evaluate": (
        evaluate_command,
        "measure loss, perplexity and scores on a data set, or on public benchmarks",
    ),
    "generate": (generate_command, "complete prompts with the run's own template"),
    "serve": (serve_command, "serve OpenAI's API over the model as it was trained"),
    "chat": (chat_command, "talk to the model in the terminal, with and without its adapter"),
    "doctor": (doctor_command, "check a machine, or every node of a job"),
    "init": (init_command, "write the launch scripts, configs and recipes into a folder"),
}
