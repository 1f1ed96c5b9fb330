"""--remote_dir: which of a run's files go to the store and when, and how long a job waits for them."""

import contextlib
import logging
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from qlora_dist.checkpoint.fetch import fetch_run, refuse_foreign_files
from qlora_dist.checkpoint.folder import (
    BEST_FOLDER,
    CHECKSUMS_FILE,
    COMPLETIONS_FILE,
    MERGED_FOLDER,
    REMOTE_JOB_FILE,
    RESULT_FILE,
    RUN_FILES,
    RunFolder,
    model_files,
    read_checksums,
)
from qlora_dist.checkpoint.format import (
    MANIFEST_FILE,
    RUN_RECORD_FILE,
    CorruptCheckpointError,
    list_checkpoints,
    read_manifest,
)
from qlora_dist.checkpoint.resume import join_restarted_job
from qlora_dist.checkpoint.write import EVALUATION_FILE, list_best_folders, rotate_checkpoints
from qlora_dist.config.flags import local_path_of
from qlora_dist.config.settings import Settings
from qlora_dist.errors import ExplainedError, InputError
from qlora_dist.remote.lease import Lease, Superseded
from qlora_dist.remote.snapshots import Catalog
from qlora_dist.remote.store import Store, refusing_denied_access
from qlora_dist.remote.uploader import LocalFile, Upload, Uploader
from qlora_dist.result import METRICS_FILE, RunResult
from qlora_dist.runtime import launch
from qlora_dist.runtime.files import remove, write_atomically
from qlora_dist.training.schedule import BestMetricState

logger = logging.getLogger(__name__)

STOP_PATIENCE_SECONDS = 60.0
"""How long a job that was told to stop goes on retrying a store that fails."""
_POLL_SECONDS = 1.0


@dataclass
class RemoteDir:
    """A run's copy in a store. Rank 0 has the lease and the uploader; with no --remote_dir, no rank has."""

    settings: Settings
    folder: RunFolder
    lease: Lease | None = None
    uploader: Uploader | None = None
    fetched: list[str] = field(default_factory=list)
    """The parts of the folder that this start has downloaded."""
    has_begun: bool = False
    keep: int = 0
    """All checkpoints stay until this job has saved one: a rerun that trains nothing deletes nothing."""

    @property
    def upload_seconds(self) -> float:
        """The time to leave for a last checkpoint, and for one that may be on its way up."""
        return 2 * self.uploader.longest_seconds if self.uploader else 0.0

    def raise_if_lost(self) -> None:
        """Raises if this job will never upload again."""
        if self.lease and self.lease.is_superseded:
            raise Superseded(str(self.settings.run.remote_dir))
        if self.uploader and self.uploader.fatal_error:
            raise self.uploader.fatal_error

    def announce_stop(self) -> None:
        if self.lease:
            self.lease.announce_closing()

    def upload_state(self) -> None:
        """Queues the newest checkpoint or, at a new run's start, only its settings."""
        self.has_begun = True
        if self.uploader:
            step, checkpoint, files = self._files_to_resume()
            self.uploader.submit(
                Upload(step=step, checkpoint=checkpoint, has_ended=False, files=files), self.keep
            )

    def upload_and_rotate(self) -> None:
        """After a save: queues the checkpoint, and removes old ones from the disk, but for those on their way up."""
        self.keep = self.settings.run.save_total_limit
        self.upload_state()
        self._rotate()

    def _rotate(self) -> None:
        if self.folder.is_writer:
            in_use = self.uploader.checkpoints_in_use if self.uploader else ()
            rotate_checkpoints(self.folder.path, self.keep, in_use)

    def upload_result(self, result: RunResult) -> None:
        """Uploads all that the run has left, and returns once it has arrived. All ranks call this."""
        self.has_begun, has_ended = True, result.status != "stopped"
        upload = None
        if self.uploader and (self.folder.path / RESULT_FILE).exists():
            step, checkpoint, files = self._files_to_resume(has_ended=has_ended)
            files |= self._files_of_result(has_ended=has_ended)
            upload = Upload(
                step=result.steps if has_ended else step,
                checkpoint=checkpoint,
                has_ended=has_ended,
                files=files,
            )
            self.uploader.submit(upload, self.keep)
        elif self.uploader and not self.uploader.has_result:  # This node joined after the end.
            raise ExplainedError(
                f"The run has ended on another node, and its results are not in {self.settings.run.remote_dir}.",
                "Run the same command on the node whose --output_dir has them: it trains nothing, and uploads.",
            )
        self.wait(has_ended=has_ended, only=None if has_ended else upload)
        if upload:
            self._rotate()
            logger.info(f"All that the run has saved is now in {self.settings.run.remote_dir}")

    def wait(self, *, has_ended: bool, only: Upload | None = None) -> None:
        """Keeps all ranks until the uploads have arrived, so that no node exits as if they had."""
        if not (url := self.settings.run.remote_dir):
            return
        ranks, uploader = self.folder.ranks, self.uploader
        deadline = 60 * self.settings.parallel.hang_minutes
        patience = deadline if has_ended else min(deadline, STOP_PATIENCE_SECONDS)
        self.announce_stop()
        if uploader:
            uploader.restart_clocks()
            if not uploader.wait(_POLL_SECONDS, only):
                logger.info(f"Waiting for the uploads to {url}.")
        while not ranks.broadcast(not uploader or uploader.wait(_POLL_SECONDS, only)):
            ranks.watchdog.tick()
            self.raise_if_lost()
            if uploader and (
                uploader.seconds_failing > patience or uploader.seconds_without_progress > deadline
            ):
                why = uploader.last_error.cause if uploader.last_error else "The store has stopped answering."
                raise ExplainedError(
                    f"The {'results' if has_ended else 'last checkpoint'} didn't arrive in {url}. {why}"
                    f" All is whole in {self.folder.path}, and so is what the store had before.",
                    "Once the store works, run the same command again. Keep this disk until then, or the run"
                    " goes on from the store's checkpoint.",
                )

    def live_files(self) -> dict[str, Path]:
        """The files that grow as the run goes, by their keys. A job's logs stay when its machine has gone."""
        assert self.lease
        path, find = self.folder.path, self.folder.find
        files = {
            it.relative_to(path).as_posix(): it
            for it in find([METRICS_FILE, "runs/**/events.out.tfevents.*"])
        }
        return files | {f"logs/{self.lease.job}/{it.name}": it for it in find(["logs/rank-*.log"])}

    def _files_to_resume(self, *, has_ended: bool = False) -> tuple[int, str | None, dict[str, LocalFile]]:
        path = self.folder.path
        names = [RUN_RECORD_FILE, "run_config.yaml", *[COMPLETIONS_FILE] * self.settings.objective.samples]
        files = self._small_files(names)
        for step, checkpoint in reversed(list_checkpoints(path).items()):
            with contextlib.suppress(CorruptCheckpointError):
                digests = {**read_manifest(checkpoint).files, MANIFEST_FILE: None}
                files |= {
                    f"{checkpoint.name}/{it}": LocalFile((checkpoint / it,), digests[it]) for it in digests
                }
                # A resume writes the best weights anew if they are the checkpoint's own.
                if (best := BestMetricState.read(checkpoint).best) and best.step != step:
                    files |= self._files_of_best(best.step, has_ended=has_ended)
                return step, checkpoint.name, files
        return 0, None, files

    def _files_of_best(self, step: int, *, has_ended: bool) -> dict[str, LocalFile]:
        hidden, best = self.folder.path / f".{BEST_FOLDER}-{step}", self.folder.path / BEST_FOLDER
        found = next(
            (it for it, its_step in list_best_folders(self.folder.path).items() if its_step == step), None
        )
        if found is None or (has_ended and found == best):
            return {}
        return {
            f"{hidden.name}/{name}": LocalFile((hidden / name, best / name), digest)
            for name, digest in _listed_files(found).items()
        }

    def _files_of_result(self, *, has_ended: bool) -> dict[str, LocalFile]:
        path = self.folder.path
        files = self._small_files([RESULT_FILE, *(name for name in RUN_FILES if "/" not in name)])
        if has_ended:
            digests = {it.relative_to(path).as_posix(): None for it in model_files(path)} | _listed_files(
                path
            )
            for part in (BEST_FOLDER, MERGED_FOLDER):
                digests |= {f"{part}/{name}": digest for name, digest in _listed_files(path / part).items()}
            files |= {name: LocalFile((path / name,), digest) for name, digest in digests.items()}
        return files

    def _small_files(self, names: list[str]) -> dict[str, LocalFile]:
        return {path.name: LocalFile((path,), may_change=True) for path in self.folder.find(names)}


def _listed_files(folder: Path) -> dict[str, str | None]:
    """The files of a model's folder that a run wrote, with the digests of the weights. The card may be edited."""
    if not (digests := read_checksums(folder)):
        return {}
    names = [*digests, CHECKSUMS_FILE, *[EVALUATION_FILE] * (folder.name.lstrip(".").startswith(BEST_FOLDER))]
    return {
        name: digests.get(name) if name.endswith(".safetensors") else None
        for name in names
        if (folder / name).is_file()
    }


@contextlib.contextmanager
def open_remote_dir(settings: Settings, folder: RunFolder) -> Iterator[RemoteDir]:
    """Tries the store, takes its lease, and fetches its run if no disk has come as far. All ranks call this."""
    remote, run, ranks = RemoteDir(settings, folder), settings.run, folder.ranks
    if not run.remote_dir:
        yield remote
        return
    with contextlib.ExitStack() as stack:
        store = catalog = None
        is_restart = False
        if ranks.rank == 0:
            with refusing_denied_access():
                store = _reach_store(run.remote_dir, folder.path)
                refuse_foreign_files(store)
                remote.lease = _take_lease(run.remote_dir, folder.path / REMOTE_JOB_FILE)
                stack.callback(remote.lease.release)
                catalog = Catalog.read(store)
            launches = [it.launch_id for it in catalog.whole[:1]]
            is_restart = launch.may_be_restart() and launches == [launch.launch_id()]
        # Where every disk is new, only the store knows that this launch has obeyed --resume.
        if is_restart := ranks.broadcast(is_restart) and run.resume != "auto":
            join_restarted_job(folder)
        had_run = (folder.path / RUN_RECORD_FILE).exists()
        goes_on = run.resume == "auto" or is_restart
        lineage = catalog.whole[0].lineage if catalog and catalog.whole and goes_on else None
        if goes_on:
            remote.fetched = fetch_run(folder, store, catalog)
        if store and catalog and remote.lease:
            remote.uploader = Uploader(
                store,
                remote.lease,
                catalog,
                lineage=lineage or remote.lease.job,
                live_files=remote.live_files,
            )
            stack.callback(remote.uploader.close)
        try:
            yield remote
        except InputError:
            # Left here, another run's checkpoint would be in the way of the corrected command.
            if folder.is_writer and not (had_run or remote.has_begun):
                for name in remote.fetched:
                    if ranks.rank == 0 or name.startswith("checkpoint-"):
                        remove(folder.path / name)
            raise


def _reach_store(url: str, output_dir: Path) -> Store:
    logger.info(f"Connecting to {url}")
    store = Store(url)
    store.make_root()
    if (path := local_path_of(url)) and Path(path).stat().st_dev == output_dir.stat().st_dev:
        logger.warning(
            f"{url} is on the same disk as {output_dir}, and would vanish with it. Is its storage mounted?"
        )
    return store


def _take_lease(url: str, job_file: Path) -> Lease:
    """The folder's lock proves that the last job which held it has ended, so that one isn't waited for."""
    lease = Lease(url, job_file.read_text() if job_file.exists() else None)
    write_atomically(job_file, lease.job.encode())
    return lease
