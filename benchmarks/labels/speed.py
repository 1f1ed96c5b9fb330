"""The CPU time of scoring a run's choices, beside one pass for each and beside generating the label.

python -m benchmarks.labels.speed RUN test.csv

RUN is one with --choices, so that its generated answers are as long as labels. No time includes loading the model.
"""

import argparse
import csv
import functools
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from qlora_dist.config.parser import settings_from_keywords
from qlora_dist.data.batch import count_prefix_tree_tokens
from qlora_dist.data.render.choices import ChoiceEncoder, ChoicePrompt
from qlora_dist.data.render.prompt_format import PromptFormat
from qlora_dist.distributed.ranks import Ranks, init_distributed_ranks
from qlora_dist.engine.choices import choice_probabilities, lengths_for_choices
from qlora_dist.engine.core import EngineCore
from qlora_dist.engine.load import load_engine
from qlora_dist.engine.plan import plan_inference
from qlora_dist.engine.planner import ModelPlanner
from qlora_dist.engine.resolve import InferenceModel, open_inference_model
from qlora_dist.generation.sampling import Request
from qlora_dist.memory.planner import DataLengths

MOST_NEW_TOKENS = 24
TEXTS_IN_DOCUMENT = 60


def encode(subject: InferenceModel, texts: Sequence[str]) -> list[ChoicePrompt]:
    renderer = PromptFormat.from_json(subject.record.prompt_format).renderer(subject.tokenizer(), None)
    encode_row = functools.partial(ChoiceEncoder().encode, renderer, names=subject.known_choices.labels)
    return [encode_row(*renderer.prompt_as_row(it), renderer.encode_prompt(it)) for it in texts]


def load(subject: InferenceModel, prompts: Sequence[ChoicePrompt], ranks: Ranks) -> EngineCore:
    """As `generate` does, for both kinds of answer."""
    planner = ModelPlanner.for_inference(subject, ranks, subject.quantization, "float32")
    layout = settings_from_keywords({"base_model": "-", "dataset": "-"}).settings
    lengths = lengths_for_choices(DataLengths(1, 1), prompts)
    plan = plan_inference(layout, planner, planner.build(), lengths)
    plan.plan_decoding(subject.record.prompt_format["stop_token_ids"], lengths.longest + MOST_NEW_TOKENS)
    return load_engine(plan)


def seconds_each(
    work: Callable[[Sequence[ChoicePrompt]], object], prompts: Sequence[ChoicePrompt], size: int
) -> float:
    started = time.process_time()
    for start in range(0, len(prompts), size):
        work(prompts[start : start + size])
    return (time.process_time() - started) / len(prompts)


@torch.no_grad()
def score_plainly(model: PeftModel, prompt: ChoicePrompt, together: int) -> np.ndarray:
    """One sequence for each choice, `together` of like length in a pass, with logits only where they are needed."""
    scores = torch.zeros(len(prompt.choices))
    order = sorted(range(len(scores)), key=lambda it: len(prompt.choices[it]))
    for start in range(0, len(order), together):
        places = order[start : start + together]
        choices = [list(prompt.choices[it]) for it in places]
        width = len(choices[-1])
        ids = torch.tensor([prompt.ids + it[:-1] + [0] * (width - len(it)) for it in choices])
        log_probs = model(input_ids=ids, logits_to_keep=width, use_cache=False).logits.log_softmax(-1)
        for place, choice, own in zip(places, choices, log_probs, strict=True):
            scores[place] = own[range(len(choice)), choice].sum()
    return scores.softmax(0).numpy()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("run")
    parser.add_argument("rows", type=Path, help="A CSV file with the column `text`.")
    parser.add_argument(
        "--count", type=int, default=16, help="Short prompts, spread over the file: 8 or more."
    )
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    with arguments.rows.open(newline="") as file:
        texts = [row["text"] for row in csv.DictReader(file)]
    subject = open_inference_model(arguments.run, None, None, False)
    starts = range(0, len(texts), len(texts) // arguments.count)[: arguments.count]
    short = encode(subject, [texts[it] for it in starts])
    long = encode(
        subject, [" ".join(texts[it : it + TEXTS_IN_DOCUMENT]) for it in starts[: arguments.count // 4]]
    )

    with init_distributed_ranks(hang_minutes=30) as ranks:
        engine = load(subject, [*short, *long], ranks)

        def generate(prompts: Sequence[ChoicePrompt]) -> None:
            engine.sample([Request(it.ids, MOST_NEW_TOKENS) for it in prompts])

        score = functools.partial(choice_probabilities, engine)
        print("| prompts | their tokens | the trie's | at a time | scoring, s | generating, s | ratio |")
        for name, prompts, size in (
            ("queries", short, 1),
            ("queries", short, len(short)),
            ("documents", long, 1),
        ):
            seconds = []
            for work in (score, generate):
                work(short[:1])  # Generating keeps its copy of the weights from here on.
                seconds.append(seconds_each(work, prompts, size))
            first = prompts[0]
            trie = count_prefix_tree_tokens(
                [np.array([*first.ids, *it[:-1]]) for it in first.choices], as_trie=True
            )
            tokens = np.mean([len(it.ids) for it in prompts])
            print(
                f"| {name} | {tokens:.0f} | {trie - len(first.ids)} | {size} | {seconds[0]:.2f} | {seconds[1]:.2f} |"
                f" {seconds[0] / seconds[1]:.1f} |",
                flush=True,
            )
        few, ours = short[: arguments.count // 8], []
        our_seconds = seconds_each(lambda it: ours.extend(score(it)), few, 1)

    four_bit = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )
    base = AutoModelForCausalLM.from_pretrained(
        subject.record.base_model, dtype=torch.float32, quantization_config=four_bit, device_map="cpu"
    )
    for module in base.modules():
        module.support_avx512bf16_for_cpu = False
    # The same values held dense, so that it doesn't dequantise in each pass.
    model = PeftModel.from_pretrained(base.dequantize(), arguments.run).float().merge_and_unload().eval()
    print("\n| plain transformers, choices in a pass | s | our speed-up | largest difference |")
    for together in (1, 16):
        started = time.process_time()
        theirs = [score_plainly(model, it, together) for it in few]
        seconds = (time.process_time() - started) / len(few)
        difference = np.abs(np.array(theirs) - ours).max()
        print(f"| {together} | {seconds:.1f} | {seconds / our_seconds:.1f} | {difference:.1e} |", flush=True)


if __name__ == "__main__":
    main()
