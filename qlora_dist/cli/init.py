"""`qlora-dist init`"""

import argparse
from importlib import resources
from pathlib import Path

from qlora_dist.config.fields import refuse_url
from qlora_dist.errors import ExitCode, InputError
from qlora_dist.runtime.logs import printable

DESCRIPTION = (
    "Write the launch scripts, the accelerate and DeepSpeed configs and the recipes. Overwrites nothing."
)

_FOLDERS = ("launch", "accelerate_configs", "deepspeed_configs", "recipes")


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="qlora-dist init", description=DESCRIPTION)
    parser.add_argument("folder", metavar="DIR", nargs="?", default=".", help="Default: this folder.")
    given = parser.parse_args(argv).folder
    refuse_url("DIR", given)
    target = Path(given).expanduser()

    written, differing = 0, []
    for folder in _FOLDERS:
        for source in (resources.files("qlora_dist") / "templates" / folder).iterdir():
            if not source.is_file():
                continue
            path, content = target / folder / source.name, source.read_bytes()
            try:
                if _write_new(path, content):
                    written += 1
                elif not path.is_file() or path.read_bytes() != content:
                    differing.append(path)
            except OSError as error:
                raise InputError(
                    f"Can't write {path}: {error.strerror}.", "Give a folder that you may write to."
                ) from None
    print(printable(f"Wrote {written} files to {', '.join(f'{target / folder}/' for folder in _FOLDERS)}."))
    for path in sorted(differing):
        print(printable(f"Kept {path}, which differs from this release's. Remove it to get that one."))
    return ExitCode.FINISHED


def _write_new(path: Path, content: bytes) -> bool:
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        path.touch(0o777 if content.startswith(b"#!") else 0o666, exist_ok=False)
    except FileExistsError:
        return False
    path.write_bytes(content)
    return True
