"""llama.cpp's converter and quantiser, which write the file."""

import importlib.util
import logging
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from qlora_dist.errors import ExplainedError, InputError

logger = logging.getLogger(__name__)

UNQUANTIZED = {"f32": "float32", "f16": "float16", "bf16": "bfloat16"}
"""The types that the converter writes by itself, each with the merge's."""
_PROGRAMS = ("convert_hf_to_gguf.py", "llama-quantize", "llama-server")
_INSTALL = (
    "Install it with `conda install -c conda-forge llama.cpp=8646`; later builds there lack the converter."
    " Or build a clone of github.com/ggml-org/llama.cpp, and give its folder as --llama_cpp."
)


class ExportFailed(ExplainedError):
    def __init__(self, cause: str, fix: str) -> None:
        super().__init__(f"The export failed, so nothing was written: {cause}", fix)


@dataclass(frozen=True)
class LlamaCpp:
    converter: Path
    quantizer: Path
    server: Path

    def write(self, model: Path, target: Path, kind: str) -> None:
        """Convert the folder `model`, which is removed to make room, and quantise it to `kind`."""
        dense = target if kind in UNQUANTIZED else model.with_suffix(".gguf")
        logger.info("Converting it with llama.cpp.")
        outtype = kind if kind in UNQUANTIZED else "auto"
        _run("converter", [sys.executable, self.converter, model, "--outfile", dense, "--outtype", outtype])
        shutil.rmtree(model)
        if dense != target:
            logger.info(f"Quantising it to {kind}.")
            _run("quantiser", [self.quantizer, dense, target, kind.upper()])
            dense.unlink()


def find_llama_cpp(folder: str | None) -> LlamaCpp:
    """Under `folder`, as a clone, a release or conda lays it out; or else on PATH."""
    root = Path(folder or "").expanduser().absolute()
    places = [root, root / "bin", root / "build" / "bin"] if folder else list(map(Path, os.get_exec_path()))
    found = {name: next((it / name for it in places if (it / name).is_file()), None) for name in _PROGRAMS}
    if missing := [name for name, path in found.items() if path is None]:
        where = f"under {root}" if folder else "on PATH"
        raise InputError(f"export needs llama.cpp, and finds no {' or '.join(missing)} {where}.", _INSTALL)
    tools = LlamaCpp(*(path.absolute() for path in found.values() if path))
    has_own_gguf = (tools.converter.resolve().parent / "gguf-py").is_dir()
    for package in ("sentencepiece", *(() if has_own_gguf else ("gguf",))):
        if importlib.util.find_spec(package) is None:
            raise InputError(
                f"llama.cpp's converter needs {package}, which isn't installed.",
                'Run `pip install "qlora-dist[gguf]"`.',
            )
    return tools


def last_lines(output: str) -> str:
    return "".join(f"\n  {line[:300]}" for line in output.strip().splitlines()[-4:])


def _run(name: str, words: Sequence[str | Path]) -> None:
    # For some models the converter would fetch and run code from the hub.
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    try:
        done = subprocess.run(
            words,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
    except OSError as error:
        raise ExportFailed(f"llama.cpp's {name} doesn't start: {error}", _INSTALL) from None
    logger.debug(done.stdout)
    if done.returncode:
        raise ExportFailed(
            f"llama.cpp's {name} ended with {done.returncode}:{last_lines(done.stdout)}",
            "If it doesn't know this model or its tokenizer, use a newer llama.cpp, or serve `qlora-dist merge`'s"
            " folder. Otherwise check that the disk has room for twice the model.",
        )
