"""One measurement in a process of its own: `python -m benchmarks.images.jobs JOB`, where JOB is JSON."""

import json
import resource
import sys
import time
from pathlib import Path
from typing import Any

from PIL import Image

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
RECIPE = Path(__file__).parents[2] / "recipes" / "smolvlm_pictures.yaml"
EDGE = 512


def read_rows(path: str) -> list[dict[str, Any]]:
    rows = [json.loads(line) for line in Path(path).read_text().splitlines()]
    return [row | {"image": Image.open(Path(path).parent / row["image"]).convert("RGB")} for row in rows]


def asking(row: dict[str, Any]) -> list[dict[str, Any]]:
    return [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": row["question"]}]}]


def with_ours(job: dict[str, Any]) -> dict[str, Any]:
    from qlora_dist.cli import run
    from qlora_dist.runtime.host_memory import prefer_huge_pages

    prefer_huge_pages()
    flags = {
        "config": RECIPE,
        "dataset": job["rows"],
        "output_dir": f"{job['folder']}/run",
        "dtype": job["dtype"],
    }
    flags |= {
        "cache_dir": f"{job['folder']}/cache",
        "eval_metric": "null",
        "merge": "false",
        "save_strategy": "no",
    }
    if run(["sft", *(f"--{name}={value}" for name, value in flags.items())]):
        raise SystemExit(1)
    result = json.loads(Path(job["folder"], "run", "result.json").read_text())
    return {"seconds": result["train_seconds"], "updates": result["steps"]}


def with_trl(job: dict[str, Any]) -> dict[str, Any]:
    import torch
    import yaml
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import AutoModelForImageTextToText, AutoProcessor, BitsAndBytesConfig
    from trl import SFTConfig, SFTTrainer

    recipe = yaml.safe_load(RECIPE.read_text())
    dtype = getattr(torch, job["dtype"])
    four_bit = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
        llm_int8_skip_modules=["model.vision_model", "model.connector", "lm_head"],
    )
    model = AutoModelForImageTextToText.from_pretrained(MODEL, dtype=dtype, quantization_config=four_bit)
    processor = AutoProcessor.from_pretrained(MODEL, size={"longest_edge": EDGE})
    answering = [
        {
            "prompt": asking(row),
            "completion": [{"role": "assistant", "content": [{"type": "text", "text": row["answer"]}]}],
            "images": [row["image"]],
        }
        for row in read_rows(job["rows"])
    ]
    args = SFTConfig(
        output_dir=job["folder"],
        use_cpu=True,
        bf16=job["dtype"] == "bfloat16",
        num_train_epochs=job["epochs"],
        max_length=None,
        learning_rate=recipe["learning_rate"],
        per_device_train_batch_size=job["micro_batch"],
        gradient_accumulation_steps=recipe["global_batch_size"] // job["micro_batch"],
        gradient_checkpointing=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    adapter = LoraConfig(
        r=16, lora_alpha=32, target_modules=r".*text_model\.layers.*_proj", task_type="CAUSAL_LM"
    )
    trainer = SFTTrainer(
        model,
        args=args,
        train_dataset=Dataset.from_list(answering),
        processing_class=processor,
        peft_config=adapter,
    )
    started = time.perf_counter()
    trainer.train()
    return {"seconds": time.perf_counter() - started, "updates": trainer.state.global_step}


def judge(job: dict[str, Any]) -> dict[str, Any]:
    """Plain transformers answers with a merged model, and also with a white page in each image's place."""
    import torch
    from transformers import AutoModelForImageTextToText, AutoProcessor

    model = AutoModelForImageTextToText.from_pretrained(job["model"], dtype=torch.float32)
    processor = AutoProcessor.from_pretrained(job["model"])

    def answer(row: dict[str, Any]) -> str:
        text = processor.apply_chat_template(asking(row), add_generation_prompt=True)
        inputs = processor(text=text, images=[row["image"]], return_tensors="pt")
        ids = model.generate(**inputs, max_new_tokens=12, do_sample=False)
        return processor.decode(ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True).strip()

    rows = read_rows(job["rows"])
    blind = answer(rows[0] | {"image": Image.new("RGB", rows[0]["image"].size, "white")})
    answers = list(map(answer, rows))
    return {
        "answers": answers,
        "exact_match": sum(it == row["answer"] for it, row in zip(answers, rows, strict=True)) / len(rows),
        "blind": sum(blind == row["answer"] for row in rows) / len(rows),
    }


def prepare(job: dict[str, Any]) -> dict[str, Any]:
    from qlora_dist.cli import run

    flags = ["--config", str(RECIPE), "--dataset", job["rows"], "--cache_dir", job["folder"], "--limit", "0"]
    started = time.perf_counter()
    if run(["inspect", *flags]):
        raise SystemExit(1)
    return {"seconds": time.perf_counter() - started}


if __name__ == "__main__":
    asked = json.loads(sys.argv[1])
    measured = {"ours": with_ours, "trl": with_trl, "judge": judge, "prepare": prepare}[asked["kind"]](asked)
    measured["peak_mib"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    Path(asked["folder"], "measured.json").write_text(json.dumps(measured))
