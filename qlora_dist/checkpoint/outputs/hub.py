"""A finished run's adapter or model, uploaded to the Hugging Face hub."""

import logging
from pathlib import Path

from huggingface_hub import CommitOperationAdd, HfApi

from qlora_dist.checkpoint.record import RECORD_FILE
from qlora_dist.checkpoint.written import model_files
from qlora_dist.config.run import RunSettings
from qlora_dist.errors import ExplainedError, InputError
from qlora_dist.runtime.hub import raise_if_outage
from qlora_dist.runtime.logs import hide_secrets

logger = logging.getLogger(__name__)


def claim_repository(run: RunSettings) -> str:
    """Create it if need be, and return its full name. Call it before training, to learn of a bad token in time."""
    name, hub = run.hub_model_id or Path(run.output_dir).expanduser().resolve().name, HfApi()
    try:
        name = hub.create_repo(name, private=run.hub_private_repo, exist_ok=True).repo_id
        # A repository that exists is returned to anyone who may read it.
        hub.auth_check(name, write=True)
        is_exposed = run.hub_private_repo and not hub.model_info(name).private
    except Exception as error:  # Each release of the hub's client raises those of another HTTP library.
        raise_if_outage(error, f"prepare {name} for --push_to_hub")
        raise InputError(
            f"Can't write to {name} on the hub: {_reason(error)}",
            "Check --hub_model_id and offline mode, and run `hf auth login` or set HF_TOKEN to a token that may write."
            " Or train without --push_to_hub, and run the same command with it later.",
        ) from None
    if is_exposed:
        raise InputError(
            f"{name} exists on the hub, and is public.",
            "Add --hub_private_repo false to publish there, or give another --hub_model_id.",
        )
    return name


def push_run(run: RunSettings, repository: str) -> None:
    folder = Path(run.output_dir).expanduser()
    # Checkpoints, logs and the report stay at home: they quote the data.
    paths = [*model_files(folder), folder / RECORD_FILE]
    try:
        files = [CommitOperationAdd(path.relative_to(folder).as_posix(), path) for path in paths]
        HfApi().create_commit(repository, files, commit_message="Add the result of a qlora-dist run")
    except Exception as error:
        raise ExplainedError(
            f"The run is whole in {folder}, but pushing it to {repository} failed: {_reason(error)}",
            "Run the same command again: it trains nothing, and pushes.",
        ) from None
    logger.info(f"Pushed {len(paths)} files to {repository}.")


def _reason(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(hide_secrets(str(error)).split())[:300]}"
