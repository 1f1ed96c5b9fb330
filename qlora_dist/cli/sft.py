"""`qlora-dist sft`"""

from qlora_dist.api import train
from qlora_dist.config.parsing.parser import parse_settings

DESCRIPTION = "Fine-tune a language model. Run it again in the same output_dir, and it goes on where it was."


def main(argv: list[str]) -> int:
    return train(lambda: parse_settings(argv, command="sft", description=DESCRIPTION)).exit_code
