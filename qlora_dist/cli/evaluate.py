"""`qlora-dist evaluate`"""

import dataclasses
import functools
import json
import logging
import math
from typing import TYPE_CHECKING

from qlora_dist.config.commands.inference import EvaluateSettings
from qlora_dist.config.parsing.parser import parse_settings
from qlora_dist.errors import ExitCode, InputError
from qlora_dist.runtime import launch
from qlora_dist.runtime.logs import quiet_imports

if TYPE_CHECKING:
    from qlora_dist.inference.evaluate import Evaluation

logger = logging.getLogger(__name__)

DESCRIPTION = (
    "Measure loss and perplexity of a base model, an adapter or a merged model: on the held-out data if"
    " there is any, else on --dataset. Takes the flags of sft; those that only steer training have no effect."
)
_NOT_GIVEN = "\0"


def main(argv: list[str]) -> int:
    parse = functools.partial(
        parse_settings, command="evaluate", description=DESCRIPTION, extra=EvaluateSettings
    )
    # The flags name the model, and the model's run then supplies defaults for them.
    first = parse([*argv, "--print_config=false"], defaults={"base_model": "", "dataset": _NOT_GIVEN})
    model, data = first.settings.model, first.settings.data
    if data.dataset == _NOT_GIVEN and data.eval_dataset is None:
        raise InputError("There is no data.", "Give --dataset.")
    launch.refuse_unconnected_processes()
    with quiet_imports():
        from qlora_dist.inference.evaluate import defaults_for, run_evaluation
        from qlora_dist.inference.subject import open_subject
        from qlora_dist.runtime.ranks import join_ranks

    parallel = first.settings.parallel
    with join_ranks(hang_minutes=parallel.hang_minutes, needs_group=parallel.offload) as ranks:
        with ranks.node_leader_first():
            subject = open_subject(
                first.extra.adapter, model.base_model or None, model.revision, model.trust_remote_code
            )
        parsed = parse(argv, defaults={**defaults_for(subject), "dataset": data.eval_dataset})
        for note in parsed.notes:
            logger.info(note)
        settings = (
            parsed.settings.replace(eval_dataset=None) if data.dataset == _NOT_GIVEN else parsed.settings
        )
        result = run_evaluation(subject, settings, ranks)
    if launch.rank() == 0:
        print(_as_json(result) if parsed.extra.json else _as_text(result))
    if not math.isfinite(result.eval_loss):
        logger.warning("The loss isn't finite. Try a wider --dtype, or an earlier checkpoint.")
        return ExitCode.DIVERGED
    if (gate := settings.run.max_eval_loss) is not None and result.eval_loss > gate:
        logger.warning(f"The loss is above --max_eval_loss, which is {gate}.")
        return ExitCode.FAILED_GATE
    return ExitCode.FINISHED


def _as_json(result: "Evaluation") -> str:
    fields = dataclasses.asdict(result)
    return json.dumps(
        fields | {name: None for name in ("eval_loss", "perplexity") if not math.isfinite(fields[name])}
    )


def _as_text(result: "Evaluation") -> str:
    return (
        f"Loss {result.eval_loss:.4f}, perplexity {result.perplexity:.3f}, over {result.supervised_tokens:,}"
        f" supervised tokens of {result.examples:,} {'held-out ' if result.held_out else ''}examples."
    )
