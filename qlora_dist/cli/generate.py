"""`qlora-dist generate`"""

import json

from qlora_dist.config.commands.inference import GENERATE_PARTS
from qlora_dist.config.parsing.flags import Flags
from qlora_dist.config.settings import build_part
from qlora_dist.errors import ExitCode, InputError
from qlora_dist.runtime import launch
from qlora_dist.runtime.logs import quiet_imports

DESCRIPTION = "Answer prompts with a base model, an adapter or a merged model, in the run's own template."


def main(argv: list[str]) -> int:
    # Of a repeated flag only the last counts, and here that would lose a picture.
    if sum(word.partition("=")[0] == "--image" for word in argv) > 1:
        raise InputError("--image is given more than once.", "Give a list, as in --image [a.png,b.png].")
    given = Flags("generate", DESCRIPTION, GENERATE_PARTS).from_argv(argv)
    model, prompts, decoding = (build_part(part, given) for part in GENERATE_PARTS)
    with quiet_imports():
        from qlora_dist.inference.generate import run_generation

    as_json = decoding.json or prompts.dataset is not None
    is_read = True

    def is_wanted() -> bool:
        return is_read

    for answer in run_generation(model, prompts, decoding, is_wanted):
        if launch.rank() == 0 and is_read:
            try:
                print(json.dumps(answer.to_json(), default=str) if as_json else answer.answer, flush=True)
            except BrokenPipeError:
                is_read = False  # The ranks must end together.
    return ExitCode.FINISHED if is_read else ExitCode.CLOSED_PIPE
