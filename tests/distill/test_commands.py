"""What the other commands make of distillation, and what it refuses before the weights load."""

import json
import shutil
from pathlib import Path

import pytest
from peft import PeftModel
from transformers import AutoTokenizer

import qlora_dist
from qlora_dist.config.settings import Settings
from qlora_dist.errors import InputError
from qlora_dist.eval.metrics import chrf
from qlora_dist.rl.distillation import open_teacher
from qlora_dist.rl.teacher_prompts import TeacherPrompts, require_same_tokens
from qlora_dist.tools.inspect import tokenize_without_weights
from tests import reference as plain
from tests import tiny
from tests.distill.conftest import distill
from tests.export.adapters import peft_adapter
from tests.ranks import command

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def prompts_only(flags, teachers, tmp_path_factory):
    folder = tmp_path_factory.mktemp("prompts")
    rows = [{"prompt": it["prompt"]} for it in tiny.sums(23)]
    own = {
        "dataset": tiny.write_jsonl(folder / "prompts.jsonl", rows),
        "eval_metric": "chrf",
        "report_prompts": 1,
    }
    return flags | own | {"teacher_model": teachers["adapter"], "learning_rate": 1e-2, "max_steps": 8}


@pytest.fixture(scope="module")
def run(prompts_only, tmp_path_factory):
    return distill(tmp_path_factory.mktemp("run"), **prompts_only).succeeded()


def test_the_student_nears_its_teacher_whose_score_is_plain_pefts(run, prompts_only):
    assert run.result["eval_loss"] < 0.8 * run.result["base_eval_loss"]
    base, rows = prompts_only["base_model"], tiny.sums(5, seed=1)
    teacher = PeftModel.from_pretrained(plain.load_base(base), prompts_only["teacher_model"])
    answers = plain.greedy_answers(teacher, base, [it["prompt"] for it in rows], 12)
    score = sum(chrf(answer, row["completion"]) for answer, row in zip(answers, rows, strict=True)) / 5
    assert run.result["teacher_metrics"] == {"chrf": pytest.approx(score)}
    assert score > 0 and score != run.result["base_metrics"]["chrf"]
    assert f"The teacher has {score:.3f}." in run.console
    assert "<th>teacher</th>" in (page := (run.folder / "report.html").read_text()) and f"{score:.3f}" in page


def test_evaluate_finds_the_teacher_and_gives_the_runs_figures(run, prompts_only):
    own = {name: prompts_only[name] for name in ("eval_dataset", "eval_metric", "cache_dir")}
    found = json.loads(command("evaluate", 2, adapter=run.folder, **own, json=True).succeeded().stdout)
    assert found["eval_loss"] == pytest.approx(run.result["eval_loss"], rel=1e-4)
    assert [found[it] for it in ("eval_metrics", "teacher_metrics")] == [
        run.result[it] for it in ("eval_metrics", "teacher_metrics")
    ]


def test_a_run_does_not_go_on_with_another_teacher(run, prompts_only, tmp_path):
    peft_adapter(tmp_path / "other", prompts_only["base_model"])
    other = {"teacher_model": tmp_path / "other", "teacher_quantization": "nf4"}
    outcome = distill(shutil.copytree(run.folder, tmp_path / "run"), **prompts_only | other)
    assert outcome.codes == [2] and "the teacher's weights or its prompts differ" in outcome.console


@pytest.mark.exhaustive
def test_a_teacher_has_its_own_system_prompt_and_finds_a_base_that_has_moved(flags, tmp_path):
    moved = shutil.copytree(flags["base_model"], tmp_path / "moved")
    own = {name: it for name, it in flags.items() if name != "max_completion_length"}
    # At this rate it is the base, and only its system prompt makes it differ from the student.
    own |= {"base_model": moved, "system_prompt": "Be brief.", "max_steps": 1, "learning_rate": 1e-12}
    qlora_dist.finetune(**own, output_dir=tmp_path / "teacher")
    shutil.rmtree(moved)
    own = flags | {"objective": "distill", "teacher_model": tmp_path / "teacher", "max_steps": 1}
    without = qlora_dist.finetune(**own, output_dir=tmp_path / "without")
    alike = qlora_dist.finetune(**own, output_dir=tmp_path / "alike", system_prompt="Be brief.")
    assert without.train_loss > 1e-3 and alike.train_loss == pytest.approx(0, abs=1e-6)


def other_tokenizer(flags, _teachers, folder):
    teacher = shutil.copytree(flags["base_model"], folder / "teacher")
    tokenizer = AutoTokenizer.from_pretrained(teacher)
    tokenizer.add_tokens(["<think>"])
    tokenizer.save_pretrained(teacher)
    return {"teacher_model": teacher}


def short_context(_flags, _teachers, folder):
    return {"teacher_model": tiny.save_tiny_model(folder / "teacher", seed=2, max_position_embeddings=56)}


def no_answers(_flags, teachers, _folder):
    return {"teacher_model": teachers["larger"], "lmbda": 0.5, "dataset": [{"prompt": "Add 1, 2."}]}


def with_template(flags, folder, template, **tokens):
    teacher = tiny.save_tiny_model(folder / "teacher", seed=2)
    tokenizer = AutoTokenizer.from_pretrained(flags["base_model"], **tokens)
    tokenizer.chat_template = template
    Path(teacher, "chat_template.jinja").unlink()
    tokenizer.save_pretrained(teacher)
    return {"teacher_model": teacher}


def thinks_first(flags, _teachers, folder):
    return with_template(flags, folder, tiny.CHAT_TEMPLATE.replace("assistant\n", "assistant\n<think>\n"))


def templated_prompts(_flags, teachers, _folder):
    prompt = "<|im_start|>user\nAdd 1, 2.<|im_end|>\n<|im_start|>assistant\n"
    return {"teacher_model": teachers["larger"], "dataset": [{"prompt": prompt}], "eval_dataset": None}


def teacher_prompts(flags, **own):
    settings = Settings.from_flat(
        flags | own | {"objective": "distill", "cache_dir": str(flags["cache_dir"])}
    )
    source, data = tokenize_without_weights(settings)
    prompts = TeacherPrompts.prepare(open_teacher(settings, source.tokenizer), settings.data, data)
    return source.tokenizer.decode(prompts.ids(data.train, 0)), prompts.end_tokens


def test_a_teacher_with_no_template_ends_an_answer_by_its_own_token(flags, tmp_path):
    prompt, end_tokens = teacher_prompts(
        flags, **with_template(flags, tmp_path, None, eos_token="<|endoftext|>")
    )
    assert prompt.endswith("<|im_start|>assistant\n") and end_tokens == (2, 0)


def test_a_named_style_is_the_students_and_a_format_string_is_for_both(flags, teachers):
    own = flags | {"teacher_model": teachers["larger"]}
    assert teacher_prompts(own, prompt_template="raw")[0].endswith("The assistant says: ")
    assert teacher_prompts(own, prompt_template="Sum: {prompt} Is: {completion}")[0].startswith("Sum: Add")


REFUSALS = {
    "teacher's template opens a reasoning block": thinks_first,
    "in the student's chat template already": templated_prompts,
    "another tokenizer.*'<think>'": other_tokenizer,
    "its context is 56": short_context,
    "The row has no answer": no_answers,
    "the student as it starts": lambda flags, *_: {"teacher_model": flags["base_model"]},
    "student as it starts": lambda _, it, __: {
        "teacher_model": it["adapter"],
        "init_adapter": it["adapter"],
        "lora_r": None,
    },
    "--teacher_model is missing": lambda *_: {},
    "--beta is 2": lambda *_: {"beta": 2},
    "--num_generations is for grpo": lambda *_: {"num_generations": 4},
    "--lmbda is for distill": lambda *_: {"objective": "grpo", "lmbda": 0.5},
}


@pytest.mark.parametrize("cause", REFUSALS)
def test_it_refuses_before_the_weights_load(flags, teachers, tmp_path, cause):
    own = flags | {"objective": "distill"} | REFUSALS[cause](flags, teachers, tmp_path)
    with pytest.raises(InputError, match=cause):
        qlora_dist.finetune(
            **{name: it for name, it in own.items() if it is not None}, output_dir=tmp_path / "run"
        )
    assert not (tmp_path / "run" / "qlora_dist.json").exists()


def test_spare_tokens_may_have_other_names():
    student, teacher = tiny.tiny_tokenizer(), tiny.tiny_tokenizer()
    student.add_tokens(["<|reserved_special_token_2|>"])
    teacher.add_tokens(["<|finetune_right_pad_id|>"])
    require_same_tokens(student, teacher, "it")
    student.add_tokens(["<tool_call>"])
    with pytest.raises(InputError, match="1 id") as refusal:
        require_same_tokens(student, teacher, "it")
    assert "generate --dataset" in refusal.value.fix
