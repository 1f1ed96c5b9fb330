"""What `sft`, `dpo` and `kto` share."""

from qlora_dist.api import train
from qlora_dist.config.parsing.parser import ParsedSettings, parse_settings
from qlora_dist.errors import InputError

_DESCRIPTIONS = {
    "sft": "Fine-tune a language model.",
    "dpo": "Train on pairs of a chosen and a rejected answer, by DPO, ORPO, SimPO and their kin.",
    "kto": "Train on answers that are labelled good or bad, by KTO.",
}


def main(argv: list[str], objective: str) -> int:
    def parse() -> ParsedSettings:
        description = (
            f"{_DESCRIPTIONS[objective]} Run it again in the same output_dir, and it goes on where it was."
        )
        parsed = parse_settings(
            argv, command=objective, description=description, defaults={"objective": objective}
        )
        if (named := parsed.settings.objective.objective) != objective:
            raise InputError(
                f"--objective is {named}, and the command is {objective}.",
                f"Run `qlora-dist {named}`; or give --objective {objective}, and check --learning_rate.",
            )
        return parsed

    return train(parse).exit_code
