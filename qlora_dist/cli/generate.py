"""`qlora-dist generate`"""

import dataclasses
import json
import logging

from qlora_dist.config.commands.inference import DecodingSettings, GenerateModelSettings, PromptSettings
from qlora_dist.config.parsing.flags import Flags
from qlora_dist.config.settings import build_part
from qlora_dist.errors import ExitCode, InputError
from qlora_dist.runtime import launch
from qlora_dist.runtime.logs import quiet_imports

logger = logging.getLogger(__name__)

DESCRIPTION = "Answer prompts with a base model, an adapter or a merged model, in the run's own template."


def main(argv: list[str]) -> int:
    parts = [GenerateModelSettings, PromptSettings, DecodingSettings]
    given = Flags("generate", DESCRIPTION, parts).from_argv(argv)
    model, prompts, decoding = (build_part(part, given) for part in parts)
    if launch.world_size() > 1:
        raise InputError("generate runs in one process.", "Start it without a launcher.")
    with quiet_imports():
        from qlora_dist.inference.generate import run_generation

    as_json, cut_off = decoding.json or prompts.dataset is not None, 0
    for answer in run_generation(model, prompts, decoding):
        print(json.dumps(dataclasses.asdict(answer)) if as_json else answer.answer, flush=True)
        cut_off += not answer.stopped
    if cut_off:
        logger.warning(
            f"{cut_off} answer(s) reached --max_new_tokens or the context's end before a stop token."
        )
    return ExitCode.FINISHED
