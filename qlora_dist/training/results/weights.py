"""Writes the live model as users get it: the adapter or the whole model, with its tokenizer and its card."""

import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from torch import nn

from qlora_dist.checkpoint.outputs import final
from qlora_dist.checkpoint.progress import Progress
from qlora_dist.checkpoint.record import RECORD_FILE
from qlora_dist.checkpoint.written import model_files
from qlora_dist.data.framing import saved_templates
from qlora_dist.model.skeleton import text_only_class
from qlora_dist.model.towers import towers_of
from qlora_dist.model.weights.companions import copy_companions
from qlora_dist.model.weights.save import save_configs, save_tokenizer
from qlora_dist.parallel.strategy import Strategy
from qlora_dist.reporting.model_card import CARD_FILE, Wrapper, model_card
from qlora_dist.reporting.result import RunResult
from qlora_dist.runtime.files import sync, write_durably
from qlora_dist.training.evaluation.standing import Standing
from qlora_dist.training.prepare import DataPlan, ModelPlan, RunPlan
from qlora_dist.training.results.summary import gather_result


@dataclass(frozen=True)
class ModelWriter:
    """All ranks call each method. Those with no `target` only help to gather."""

    model: ModelPlan
    data: DataPlan
    run: RunPlan
    strategy: Strategy
    trainable: Mapping[str, nn.Parameter]

    def write(self, result: RunResult, target: Path | None, *, is_best: bool = False) -> None:
        blueprint, source = self.model.blueprint, self.model.source
        examples = self.data.examples
        if blueprint.lora_config:
            final.write_adapter(target, self.strategy, self.trainable, blueprint)
        else:
            final.write_whole_model(target, self.strategy, self.trainable, blueprint, self.model.reader)
            if target:
                save_configs(target, blueprint.bare, source, examples.prompt_format.stop_token_ids)
        if target:
            template = saved_templates(examples.prompt_format, source.tokenizer)
            save_tokenizer(target, source.tokenizer, template)
            for name, content in self.model.pictures.processor.files.items() if self.model.pictures else ():
                write_durably(target / name, content)
            if not blueprint.lora_config:
                copy_companions(target, source, source.tokenizer, template)
            wrapper = describe_wrapper(self.model)
            card = model_card(
                self.run.settings,
                result,
                len(examples.train),
                wrapper,
                is_best=is_best,
                saw_images=bool(examples.gallery),
            )
            write_durably(target / CARD_FILE, card)

    def write_best(self, progress: Progress, standing: Standing, target: Path | None) -> None:
        """The live model, whose evaluation is the best in `standing`."""
        so_far = gather_result(
            "finished",
            None,
            progress,
            standing,
            run=self.run,
            is_fast=self.model.blueprint.fast,
            ranks=self.strategy.ranks,
            held=0,
        )
        self.write(so_far, target, is_best=True)
        if target:
            write_durably(target / RECORD_FILE, self.run.record.to_bytes())


def copy_model(source: Path, target: Path | None) -> None:
    """What `write_best` wrote, without the record, which the run's folder has."""
    if target is None:
        return
    for path in model_files(source):
        if path != source / RECORD_FILE:
            copy = target / path.relative_to(source)
            copy.parent.mkdir(parents=True, exist_ok=True)
            sync(shutil.copyfile(path, copy))


def describe_wrapper(model: ModelPlan) -> Wrapper | None:
    bare = model.blueprint.bare
    if not towers_of(bare).paths:
        return None
    rows = model.blueprint.vocab_size
    is_grown = rows > model.source.config.get_text_config().vocab_size
    return Wrapper(type(bare).__name__, text_only_class(bare.config), rows if is_grown else None)
