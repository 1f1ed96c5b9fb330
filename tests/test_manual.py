"""The manual's commands: all of them parse, and those of each job's page run as they are written."""

import argparse
import re
import runpy
import shlex
import string
from pathlib import Path

import pytest
from huggingface_hub import constants

from qlora_dist import cli
from qlora_dist.config.flags import FlagParser
from qlora_dist.errors import InputError
from tests import tiny
from tests.export.gguf.conftest import llama_cpp, save_model  # noqa: F401
from tests.ranks import Job, train

ROOT = Path(__file__).parents[1]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TRAINERS = ("sft", "dpo", "kto", "grpo", "reward", "distill")
HEREDOC = re.compile(r"^cat >\s*(\S+) <<'END'\n(.*?)^END\n", re.MULTILINE | re.DOTALL)
FENCE = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
# The program's name, or a launcher's `-m qlora_dist.sft`.
PROGRAM = re.compile(r"(?:^|[|&;] *)(?:\w+=\S* +)*qlora-dist +|-m qlora_dist[. ]")


def fenced(text, *languages):
    return [code for language, code in FENCE.findall(text) if language in languages]


def arguments(line):
    """Of the line's qlora-dist command, up to a pipe, a redirection or a comment."""
    if not (program := PROGRAM.search(line.strip())):
        return None
    words = shlex.shlex(line.strip()[program.end() :], posix=True, punctuation_chars=True)
    words.whitespace_split = True
    argv = []
    for word in words:
        if word and set(word) <= set(words.punctuation_chars):
            break
        argv.append(word)
    return argv


def commands(text):
    """The arguments of each fenced command, with the page's variables filled in."""
    script = HEREDOC.sub("", "".join(fenced(text, "bash", "sh", ""))).replace("\\\n", " ")
    variables = dict(re.findall(r"""^(\w+)=["']?([^"'\n]*?)["']?(?: +#.*)?$""", script, re.MULTILINE))
    return list(filter(None, map(arguments, string.Template(script).safe_substitute(variables).splitlines())))


def value_of(flag, argv):
    return argv[argv.index(flag) + 1] if flag in argv else None


def set_up_clone(text, folder):
    """What a page's commands find in a clone, and the files that the page writes itself."""
    for name in ("examples", "recipes"):
        (folder / name).symlink_to(ROOT / name)
    for name, content in HEREDOC.findall(text):
        (folder / name).write_text(content)


def write_if_absent(name, content):
    path = Path(name.lstrip("/"))
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content)


class Parsed(Exception):
    pass


def stop_after(monkeypatch, owner, name):
    parse = getattr(owner, name)

    def parse_and_stop(*args, **kwargs):
        parse(*args, **kwargs)
        raise Parsed

    monkeypatch.setattr(owner, name, parse_and_stop)


def parse_error(argv):
    if argv[0] not in cli.COMMANDS:
        return "no such command"
    try:
        cli.COMMANDS[argv[0]][0](argv[1:])
    except Parsed:
        return None
    except (InputError, SystemExit) as error:
        return repr(error)
    return "it ran"


@pytest.fixture
def only_parsing(tmp_path, monkeypatch):
    """Each command ends once it has its settings."""
    monkeypatch.chdir(tmp_path)
    stop_after(monkeypatch, cli, "parse_settings")
    stop_after(monkeypatch, cli, "sections_from_argv")
    stop_after(monkeypatch, argparse.ArgumentParser, "parse_args")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_command_parses(page, only_parsing, tmp_path, monkeypatch):
    text = page.read_text()
    assert "<<<<<<<" not in text
    set_up_clone(text, tmp_path)
    errors = {}
    for argv in commands(text):
        config = value_of("--config", argv)
        if config and not config.startswith("recipes/"):  # The reader's own, or a run's.
            write_if_absent(config, "base_model: model\ndataset: train.jsonl\n")
        errors[shlex.join(argv)] = parse_error(argv)
        if folder := value_of("--output_dir", argv):  # A later command may name it as a model.
            write_if_absent(f"{folder}/adapter_config.json", "{}")

    # A command within a sentence may leave out flags that are required.
    def read_flags_and_stop(self, argv, faults):
        read_argv(self, argv, faults)
        faults.raise_any()
        raise Parsed

    read_argv = FlagParser.read_argv
    monkeypatch.setattr(FlagParser, "read_argv", read_flags_and_stop)
    for line in re.findall(r"`(qlora-dist [a-z][^`]*)`", FENCE.sub("", text)):
        errors[line] = parse_error(arguments(line))
    assert not {line: error for line, error in errors.items() if error}


def test_a_wrong_command_in_a_page_is_found(only_parsing):
    page = """```bash
model=a/b
qlora-dist sft --base_model $model \\
    --dataset rows.csv  # it's right
torchrun -m qlora_dist.sft --base_model $model --dataset rows.csv --epochz 2 >log
echo Hi | qlora-dist generate --adapter output
qlora-dist train
```"""
    right, *wrong = commands(page)
    assert right == ["sft", "--base_model", "a/b", "--dataset", "rows.csv"] and parse_error(right) is None
    for argv, cause in zip(wrong, ("--epochz is not a flag", "no prompt", "no such command"), strict=True):
        assert cause in parse_error(argv)


def small_sums():
    return [
        {"question": f"Calculate {first} + {second}.", "answer": str(first + second)}
        for first in range(5)
        for second in range(5)
    ]


def teach_sums(model, folder):
    """Like a real model, the result ends its answers and is sometimes right. A random one babbles."""
    data = {"dataset": tiny.write_jsonl(folder / "rows.jsonl", small_sums()), "cache_dir": folder / "cache"}
    schedule = {"lora_r": 0, "learning_rate": 3e-3, "max_steps": 40, "save_strategy": "no"}
    return train(folder / "taught", base_model=model, **data, **schedule).succeeded().folder


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    return teach_sums(tiny.save_tiny_model(folder / "random", max_position_embeddings=2048), folder)


def use_own_cache():
    """The fork server has read the variable already."""
    constants.HF_HOME = str(Path("hf_home").absolute())


@pytest.fixture
def follow(tmp_path, monkeypatch):
    """Runs a page in a clone, with sums in place of reasoning-gym's. Gives each command's outcome."""
    monkeypatch.chdir(tmp_path)
    tiny.write_jsonl(tmp_path / "sums.jsonl", small_sums())

    def run(name, model):
        # Under the hub's name, so that the recipes find it too.
        (tmp_path / MODEL).parent.mkdir()
        (tmp_path / MODEL).symlink_to(model)
        text = (ROOT / "docs" / f"{name}.md").read_text()
        set_up_clone(text, tmp_path)
        if script := "".join(fenced(text, "python")):
            (tmp_path / "script.py").write_text(script)
            runpy.run_path("script.py")["engine"].close()
        outcomes = []
        for argv in commands(text):
            capped = [*argv, "--max_steps", "3"] if argv[0] in TRAINERS else argv
            job = Job(capped, folder=value_of("--output_dir", argv), before=use_own_cache)
            outcomes.append(job.wait(600).succeeded())
        return outcomes

    return run


@pytest.mark.slow
@pytest.mark.exhaustive
class TestJobPages:
    def test_tutorial(self, follow, llama_cpp, tmp_path):  # noqa: F811
        # llama.cpp's converter needs a real tokenizer.
        model = teach_sums(save_model(tmp_path / "random", "instruct"), tmp_path)
        inspected, trained, _, exported = follow("tutorial", model)
        assert "⟦billing<|im_end|>⟧" in inspected.stdout
        assert re.search(r"^exact_match: \S+ before, \S+ after", trained.console, re.MULTILINE)
        assert (tmp_path / "output-tickets" / "report.html").exists()
        assert (exported.folder / "Modelfile").exists() and list(exported.folder.glob("model-*.gguf"))

    def test_labels(self, follow, chat_model):
        trained, one, _ = follow("labels", chat_model)
        assert trained.result["intervals"].keys() == {"accuracy", "macro_f1"}
        assert '"confidence"' in one.stdout
        assert "probabilities.billing" in (trained.folder / "sorted.csv").read_text()

    def test_preferences(self, follow, chat_model):
        _, first, _, aligned = follow("preferences", chat_model)
        assert first.column("loss")[0] == pytest.approx(0.693, abs=1e-3) and "Accuracy: in" in first.console
        assert (aligned.folder / "merged" / "merge.json").exists()

    def test_grpo(self, follow, chat_model):
        _, *runs = follow("grpo", chat_model)
        for run, reward in zip(runs, ("final_number", "has_answer"), strict=True):
            assert run.result["no_signal"] is None and f"rewards/{reward}/mean" in run.result["eval_metrics"]

    def test_engine(self, follow, chat_model, capsys):
        [generated] = follow("engine", chat_model)
        losses = [float(line) for line in capsys.readouterr().out.splitlines()]
        assert losses[-1] < losses[0] and generated.stdout.strip()

    def test_forgetting(self, follow, chat_model):
        trained, evaluated = follow("forgetting", chat_model)
        assert f"{trained.result['eval_metrics']['retain_kl']:.4f}" in evaluated.stdout

    def test_distill(self, follow, chat_model):
        _, student, _, from_answers = follow("distill", chat_model)
        assert "exact_match" in student.result["teacher_metrics"]
        assert from_answers.result["status"] == "finished"
