"""`qlora-dist evaluate`"""

import dataclasses
import functools
import json
import logging
import math
from typing import TYPE_CHECKING

from qlora_dist.api import measure
from qlora_dist.config.commands.inference import EvaluateSettings
from qlora_dist.config.parsing.parser import parse_settings
from qlora_dist.errors import ExitCode
from qlora_dist.runtime import launch

if TYPE_CHECKING:
    from qlora_dist.inference.evaluate import Evaluation

logger = logging.getLogger(__name__)

DESCRIPTION = (
    "Measure loss, perplexity and scores of a base model, an adapter or a merged model: on the held-out data if"
    " there is any, else on --dataset. Takes the flags of sft; those that only steer training have no effect."
)


def main(argv: list[str]) -> int:
    parse = functools.partial(
        parse_settings, command="evaluate", description=DESCRIPTION, extra=EvaluateSettings
    )
    silent = [*argv, "--print_config=false"]
    result, parsed = measure(
        lambda defaults, is_final: parse(argv if is_final else silent, defaults=defaults)
    )
    if launch.rank() == 0:
        print(_as_json(result) if parsed.extra.json else _as_text(result))
    if not math.isfinite(result.eval_loss):
        logger.warning("The loss isn't finite. Try a wider --dtype, or an earlier checkpoint.")
        return ExitCode.DIVERGED
    if (gate := parsed.settings.run.max_eval_loss) is not None and result.eval_loss > gate:
        logger.warning(f"The loss is above --max_eval_loss, which is {gate}.")
        return ExitCode.FAILED_GATE
    return ExitCode.FINISHED


def _as_json(result: "Evaluation") -> str:
    fields = dataclasses.asdict(result)
    return json.dumps(
        fields | {name: None for name in ("eval_loss", "perplexity") if not math.isfinite(fields[name])}
    )


def _as_text(result: "Evaluation") -> str:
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
