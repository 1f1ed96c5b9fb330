"""Uploads a finished run's adapter or model to the Hugging Face hub."""

import fnmatch
import json
import logging
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

from qlora_dist.checkpoint.folder import (
    ADAPTER_OUTPUT_FILES,
    FULL_MODEL_OUTPUT_FILES,
    MODEL_FILES,
    model_files,
)
from qlora_dist.checkpoint.format import ADAPTER_CONFIG_FILE, RUN_RECORD_FILE
from qlora_dist.config.settings import PATH_FLAGS, RunSettings
from qlora_dist.errors import ExplainedError, InputError
from qlora_dist.runtime.files import json_bytes
from qlora_dist.runtime.hub import raise_if_hub_outage
from qlora_dist.runtime.logs import hide_secrets

logger = logging.getLogger(__name__)

# The keys under which transformers, peft and we note where something came from.
_PATH_KEY = re.compile(r"(.*_)?(path|file|dir|folder)s?|base_model")
_HUB_SNAPSHOT_PATH = re.compile(r"models--(?P<name>[^/]+)/snapshots/(?P<commit>[0-9a-f]{40})/?$")


def prepare_hub_repo(run: RunSettings) -> str:
    """Create the repository if need be, and return its full name. Called before training, to find a bad token."""
    name, hub = run.hub_model_id or Path(run.output_dir).expanduser().resolve().name, HfApi()
    try:
        name = hub.create_repo(name, private=run.hub_private_repo, exist_ok=True).repo_id
        # A repository that exists is returned to anyone who may read it.
        hub.auth_check(name, write=True)
        found = hub.model_info(name)
    except Exception as error:  # Each release of the hub's client raises those of another HTTP library.
        raise_if_hub_outage(error, f"prepare {name} for --push_to_hub")
        raise InputError(
            f"Can't write to {name} on the hub: {_format_hub_error(error)}",
            "Check --hub_model_id and offline mode, and run `hf auth login` or set HF_TOKEN to a token that may write."
            " Or train without --push_to_hub, and run the same command with it later.",
        ) from None
    if run.hub_private_repo and not found.private:
        raise InputError(
            f"{name} exists on the hub, and is public.",
            "Add --hub_private_repo false to publish there, or give another --hub_model_id.",
        )
    there = [file.rfilename for file in found.siblings or ()]
    if RUN_RECORD_FILE not in there and (theirs := _names_matching(there, MODEL_FILES)):
        raise InputError(
            f"{name} on the hub holds a model that no run of ours pushed ({theirs[0]}), which this would change.",
            "Give another --hub_model_id.",
        )
    return name


def _names_matching(names: Iterable[str], patterns: Sequence[str]) -> list[str]:
    return [name for name in names if any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)]


def push_run_to_hub(run: RunSettings, repository: str) -> None:
    """Upload the model's files and the run's record in one commit, and delete those of an earlier model."""
    folder = Path(run.output_dir).expanduser()
    # Checkpoints, logs and the report stay at home: they quote the data.
    paths = [*model_files(folder), folder / RUN_RECORD_FILE]
    try:
        files = [
            CommitOperationAdd(path.relative_to(folder).as_posix(), _redact_for_upload(path))
            for path in paths
        ]
        # What an earlier push left would be loaded in place of this model. The repository's history keeps it.
        there = {file.rfilename for file in HfApi().model_info(repository).siblings or ()}
        left = sorted(there - {file.path_in_repo for file in files}) if RUN_RECORD_FILE in there else []
        stale = map(
            CommitOperationDelete, _names_matching(left, (*ADAPTER_OUTPUT_FILES, *FULL_MODEL_OUTPUT_FILES))
        )
        HfApi().create_commit(
            repository, [*files, *stale], commit_message="Add the result of a qlora-dist run"
        )
    except Exception as error:
        raise ExplainedError(
            f"The run is whole in {folder}, but pushing it to {repository} failed: {_format_hub_error(error)}",
            "Run the same command again: it trains nothing, and pushes.",
        ) from None
    logger.info(f"Pushed {len(paths)} files to {repository}.")


def _redact_for_upload(path: Path) -> Path | bytes:
    """Return the file as it may leave the machine: of a local path, a config keeps only the last part."""
    if not (path.name == RUN_RECORD_FILE or path.name.endswith("config.json")):
        return path
    stored = json.loads(path.read_bytes())
    public = _strip_local_paths(stored)
    if path.name == ADAPTER_CONFIG_FILE and _is_local_path(base := stored["base_model_name_or_path"] or ""):
        # peft would fetch whichever model on the hub has the folder's name.
        found = _HUB_SNAPSHOT_PATH.search(base)
        public["base_model_name_or_path"] = found and found["name"].replace("--", "/")
        public["revision"] = found and found["commit"]
    return path if public == stored else json_bytes(public)


def _strip_local_paths(value: Any, key: str = "") -> Any:
    if isinstance(value, dict):
        # A template's variables are text that the model saw.
        return {
            name: it if name == "chat_template_kwargs" else _strip_local_paths(it, name)
            for name, it in value.items()
        }
    if isinstance(value, list):
        return [_strip_local_paths(it, key) for it in value]
    if not isinstance(value, str) or key == "chat_template":
        return value
    is_path = _is_local_path(value) if _PATH_KEY.fullmatch(key) else key in PATH_FLAGS
    return Path(value).name if is_path else value


def _is_local_path(name: str) -> bool:
    """Whether `name` can't be a name on the hub, or is a path on this machine."""
    return not re.fullmatch(r"(\w[\w.-]*/)?[\w.-]*", name) or bool(name and Path(name).exists())


def _format_hub_error(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(hide_secrets(str(error)).split())[:300]}"
