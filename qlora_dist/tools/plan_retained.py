"""What a retained set adds to `plan`: its reference, its rows' lengths and its part of each update."""

import dataclasses
import datetime
from collections.abc import Callable

from qlora_dist.config.settings import Settings
from qlora_dist.data.render.prompt_format import PromptFormat
from qlora_dist.engine.planner import ModelPlanner
from qlora_dist.engine.tokenizer import inherited_framing, read_retained_set
from qlora_dist.memory.planner import DataLengths, Hardware
from qlora_dist.memory.sizes import UpdateTokens
from qlora_dist.models.meta_model import MetaModel
from qlora_dist.rl.retention import initial_model, plan_reference, with_reference
from qlora_dist.training.retain import retained_batch_size


def plan_retained_set(
    settings: Settings,
    lengths: DataLengths,
    planner: ModelPlanner,
    meta_model: MetaModel,
    hardware: Hardware,
    as_on_devices: Callable[[MetaModel], MetaModel],
) -> tuple[DataLengths, UpdateTokens | None]:
    """The `lengths` with it, and the retained tokens of an update. Given --max_length, its rows aren't read."""
    source, wanted = planner.source, settings.retain
    assumption = None
    if settings.data.max_length:
        longest = supervised = min(
            wanted.retain_max_length, source.context_length or wanted.retain_max_length
        )
        count, row_tokens, answer_tokens = None, float(longest), float(longest)
        assumption = "every retained row fills --retain_max_length"
    else:
        run = PromptFormat.from_settings(settings.data, source.tokenizer, datetime.date.today())
        run = dataclasses.replace(run, inherited=inherited_framing(source, planner.saved))
        rows = read_retained_set(settings, source, run)
        longest, supervised = int(rows.lengths.max()), int(rows.answer_lengths.max())
        count, row_tokens = rows.count_rows(rows.trained), rows.mean_row_tokens
        answer_tokens = float(rows.answer_lengths[rows.trained].sum()) / count
        if rows.longest_written:
            assumption = (
                "the reference's answers to retained prompts have their full length, and take no time"
            )
    own_tokens = settings.batch.update_size(hardware.ranks) * (lengths.mean or lengths.row)
    size = retained_batch_size(wanted, own_tokens, row_tokens, count)
    reference = plan_reference(initial_model(source, planner.saved), planner, meta_model, loadable=False)
    reference.meta_model = as_on_devices(reference.meta_model)
    is_trained = bool(wanted.retain_weight)
    lengths = with_reference(
        lengths, reference, longest, supervised, on_cpu=hardware.on_cpu, is_trained=is_trained
    )
    work = UpdateTokens(size * row_tokens, size * answer_tokens, row_tokens, assumption=assumption)
    return lengths, work if is_trained else None
