"""The updates of GRPO: sample a batch with the live weights, score it, and train on it once or several times."""

import contextlib
import dataclasses
import io
import json
import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from transformers import TrainerState

from qlora_dist.checkpoint.folder import LAST_BATCH_FILE, START_AFRESH_HINT, RunFolder
from qlora_dist.data.cache import Example
from qlora_dist.engine.core import BeforePass, EngineCore
from qlora_dist.errors import InputError
from qlora_dist.eval.eval_set import ScoredCompletions
from qlora_dist.losses.base import Objective
from qlora_dist.losses.grpo import BatchCounts, GRPOObjective, ScoredCompletion, compute_advantages
from qlora_dist.models.meta_model import MetaModel
from qlora_dist.rl.environment import Environment, completion_metrics, reward_metrics, tool_metrics
from qlora_dist.rl.rewards import Rewards
from qlora_dist.rl.rollout import PromptRow, Rollout, read_prompt_rows
from qlora_dist.rl.signal import IdleStreak, SignalMonitor
from qlora_dist.runtime.launch import StopRequested
from qlora_dist.training.completions import CompletionsFile, completion_lines
from qlora_dist.training.session import Session
from qlora_dist.training.updates import NoSignal, RunOutline, Update, UpdatePlan, UpdateSource

logger = logging.getLogger(__name__)

SAMPLING_DIFFERENCE_KEY = "sampling_logp_difference"
_STATE_FILE = "grpo.json"
# In nats, on average. Rounding in 16 bits gives a few hundredths.
_LARGE_SAMPLING_DIFFERENCE = 0.25
_REFERENCE_ADAPTER_FILE = "reference_adapter.npz"


@dataclass(frozen=True)
class _LastBatch:
    """What the rewards were last given and returned, by which a finished run tells whether they have changed.

    A function's code can't tell: its result also depends on what it calls, on globals and on files.
    """

    step: int
    max_steps: int
    examples: list[int]
    """The prompts' places in the training data."""
    groups: list[list[Rollout]]
    rewards: dict[str, list[list[float]]]

    def write(self, folder: RunFolder) -> None:
        if folder.is_writer:
            groups = [[it.for_rewards() for it in group] for group in self.groups]
            (folder.path / LAST_BATCH_FILE).write_text(json.dumps(vars(self) | {"groups": groups}))

    @classmethod
    def read(cls, folder: RunFolder) -> "_LastBatch | None":
        """Rank 0's, on all ranks. None if the file was removed, or torn by a kill."""
        stored = None
        if folder.ranks.rank == 0:
            with contextlib.suppress(FileNotFoundError, ValueError):
                fields = json.loads((folder.path / LAST_BATCH_FILE).read_bytes())
                groups = [[Rollout(**it) for it in group] for group in fields.pop("groups")]
                stored = cls(groups=groups, **fields)
        return folder.ranks.broadcast(stored)


@dataclass
class _Batch:
    """The completions that are trained on, and all else that their further iterations need."""

    completions: list[ScoredCompletion]
    counts: BatchCounts
    metrics: dict[str, float]

    def to_json(self) -> dict[str, object]:
        def listed(it: ScoredCompletion) -> list[object]:
            arrays = (*it.examples[0], it.old_log_probs, it.reference_log_probs)
            return [it.advantage, *(None if array is None else array.tolist() for array in arrays)]

        return {
            "completions": list(map(listed, self.completions)),
            "counts": vars(self.counts),
            "metrics": self.metrics,
        }

    @classmethod
    def from_json(cls, stored: dict) -> "_Batch":
        completions = [
            ScoredCompletion(
                (index,),
                (Example(np.array(ids), np.array(labels)),),
                advantage,
                *(None if it is None else np.array(it, np.float32) for it in log_probs),
            )
            for index, (advantage, ids, labels, *log_probs) in enumerate(stored["completions"])
        ]
        return cls(completions, BatchCounts(**stored["counts"]), stored["metrics"])


@dataclass
class _Sampled:
    """A batch as it was sampled. Nothing of it is recorded until its first update has ended."""

    examples: list[int]
    rows: list[PromptRow]
    groups: list[list[Rollout]]
    rewards: Rewards
    advantages: np.ndarray
    log_probs: list[list[float]] = field(default_factory=list)
    """The sampler's, for each completion that is trained on."""


class GRPOPlan(UpdatePlan):
    """Loads and tries the rewards and the tools."""

    def __init__(self, run: RunOutline, meta_model: MetaModel) -> None:
        settings, data = run.settings, run.data
        self.environment = Environment.prepare(
            settings, data, run.tokenizer, run.processor, run.loader, run.planner.ranks
        )
        super().__init__(run, meta_model)
        lengths = self.lengths.with_completions(settings.grpo, data.max_length)
        self.lengths = lengths.with_reward_models(it.memory_bytes for it in self.environment.rewards.models)

    def check_finished_run(self, folder: RunFolder) -> None:
        """Refuses to give it as the result of rewards other than those that it learned from."""
        if not (batch := _LastBatch.read(folder)):
            return
        rows = list(read_prompt_rows(self.run.data, self.run.data.train, batch.examples))

        def score() -> dict[str, np.ndarray]:
            state = TrainerState(global_step=batch.step, max_steps=batch.max_steps)
            return self.environment.rewards.score(rows, batch.groups, state).by_function

        for name, now in score().items():
            before = np.array(batch.rewards[name])
            differs = ~np.isclose(now, before, equal_nan=True)
            # A function that doesn't repeat itself, such as a model's judgement, proves nothing.
            if differs.any() and np.allclose(now, score()[name], equal_nan=True):
                at = tuple(np.argwhere(differs)[0])
                raise InputError(
                    f"The run in {folder.path} has ended, and the reward {name} has changed since: it gave"
                    f" {before[at]:g} to a completion of {rows[at[0]].place}, and now gives {now[at]:g}.",
                    f"To train with it, {START_AFRESH_HINT}.",
                )

    def load_models(self) -> None:
        self.environment.rewards.load_models()

    def start(self, engine: EngineCore, objective: Objective, session: Session) -> UpdateSource:
        return GRPOUpdates(self, engine, session.folder)

    def rescore(self, marks: ScoredCompletions, step: int) -> tuple[dict[str, float], ScoredCompletions]:
        assert self.run.data.eval is not None
        state = TrainerState(global_step=step, max_steps=self.run.intervals.total_steps)
        return self.environment.add_rewards(self.run.data.eval, marks, state)


class GRPOUpdates(UpdateSource):
    """Each batch of prompts gives `num_iterations` updates."""

    def __init__(self, plan: GRPOPlan, engine: EngineCore, folder: RunFolder) -> None:
        run, checkpoint = plan.run, plan.run.resume.checkpoint
        self._run, self._engine, self._folder = run, engine, folder
        self._environment, self._eval_set, self._settings = plan.environment, plan.eval_set, run.settings.grpo
        self._file = CompletionsFile(folder, run.resume)
        self._reference = _ReferencePolicy(engine, checkpoint) if run.settings.objective.beta else None
        self._finished_steps = run.resume.step
        self._signal = SignalMonitor()
        self._batch: _Batch | None = None
        self._sampled: _Sampled | None = None
        self._has_warned_of_sampler = False
        if checkpoint:
            stored = json.loads((checkpoint / _STATE_FILE).read_bytes())
            self._signal = SignalMonitor(
                **stored["signal"] | {"idle": IdleStreak(**stored["signal"]["idle"])}
            )
            self._batch = stored["batch"] and _Batch.from_json(stored["batch"])

    def next_update(self, state: TrainerState, before_pass: BeforePass) -> Update:
        passes: list[list[ScoredCompletion]] = []
        if not self._is_mid_batch:
            self._sampled = self._sample(state, before_pass)
            self._batch, everyone = self._make_batch(self._sampled, before_pass)
            passes = [everyone, *[self._batch.completions] * bool(self._reference)]
        assert self._batch
        objective = GRPOObjective(self._run.settings.objective, self._settings, self._batch.counts)
        tokens = sum(len(it.examples[0].input_ids) for it in next(iter(passes), self._batch.completions))
        return Update(objective, self._batch.completions, tokens, forward_passes=passes)

    def finish_update(self, update: Update) -> dict[str, float]:
        batch, sampled = self._batch, self._sampled
        assert batch and isinstance(update.objective, GRPOObjective)
        self._finished_steps += 1
        if sampled:
            self._record_first_pass(batch, sampled, update.objective)
            self._signal.add(
                sampled.groups, sampled.rewards, has_signal=any(it.advantage for it in batch.completions)
            )
            self._file.append(
                completion_lines(
                    self._finished_steps,
                    self._environment.sampler,
                    sampled.rows,
                    sampled.groups,
                    sampled.rewards,
                    sampled.advantages,
                )
            )
            values = {name: it.tolist() for name, it in sampled.rewards.by_function.items()}
            steps = (self._finished_steps - 1, self._run.intervals.total_steps)
            _LastBatch(*steps, sampled.examples, sampled.groups, values).write(self._folder)
            self._sampled = None
        return batch.metrics

    def evaluate(
        self, state: TrainerState, before_pass: BeforePass
    ) -> tuple[dict[str, float], ScoredCompletions | None]:
        run = self._run
        assert run.data.eval is not None and self._eval_set
        return self._environment.evaluate(self._engine, run.data.eval, self._eval_set, state, before_pass)

    def checkpoint_files(self) -> dict[str, bytes]:
        self._file.sync()
        batch = self._batch.to_json() if self._batch and self._is_mid_batch else None
        files = {
            _STATE_FILE: json.dumps({"signal": dataclasses.asdict(self._signal), "batch": batch}).encode()
        }
        return files | (self._reference.checkpoint_files() if self._reference else {})

    @property
    def no_signal(self) -> NoSignal | None:
        signal = self._signal
        ends_run = signal.is_out_of_patience(self._settings)
        if not (ends_run or (signal.idle.batches and not signal.has_had_signal)):
            return None
        return NoSignal(signal.idle.explain(self._settings), ends_run, not signal.has_had_signal)

    @property
    def _is_mid_batch(self) -> bool:
        return self._finished_steps % self._settings.num_iterations > 0

    def _sample(self, state: TrainerState, before_pass: BeforePass) -> _Sampled:
        run, environment = self._run, self._environment
        number = self._finished_steps // self._settings.num_iterations
        examples = run.batches.examples(number)
        rows = list(read_prompt_rows(run.data, run.data.train, examples))
        groups = environment.sampler.sample(
            self._engine, rows, (run.settings.optimizer.seed, number), before_pass
        )
        rewards = environment.rewards.score(rows, groups, state)
        advantages = compute_advantages(rewards.total, self._settings.scale_rewards)
        return _Sampled(examples, rows, groups, rewards, advantages)

    def _make_batch(
        self, sampled: _Sampled, before_pass: BeforePass
    ) -> tuple[_Batch, list[ScoredCompletion]]:
        """Leaves out the completions that have no gradient. Also returns all that were sampled."""
        everyone: list[ScoredCompletion] = []
        trained: list[ScoredCompletion] = []
        tokens = 0
        for row, group, advantages in zip(
            sampled.rows, sampled.groups, sampled.advantages.tolist(), strict=True
        ):
            for rollout, advantage in zip(group, advantages, strict=True):
                everyone.append(ScoredCompletion((len(trained),), (rollout.as_example(row.ids),), advantage))
                if self._settings.mask_truncated_completions and not rollout.stopped:
                    continue
                tokens += len(rollout.log_probs)
                if advantage or self._reference:
                    trained.append(everyone[-1])
                    sampled.log_probs.append(rollout.log_probs)
        if self._reference and trained:
            with self._reference.active():
                found = self._engine.log_probs(trained, before_pass, self._settings.temperature)
            trained = [
                dataclasses.replace(it, reference_log_probs=own.numpy())
                for it, own in zip(trained, found, strict=True)
            ]
        rollouts = [it for group in sampled.groups for it in group]
        metrics = reward_metrics(sampled.rewards) | completion_metrics(rollouts)
        metrics |= tool_metrics(rollouts) if self._settings.tools else {}
        batch = _Batch(trained, BatchCounts(len(everyone), tokens), sampled.rewards.metrics | metrics)
        return batch, everyone

    def _record_first_pass(self, batch: _Batch, sampled: _Sampled, objective: GRPOObjective) -> None:
        """Keeps the first iteration's log-probabilities as the old ones, and compares the sampler's with them."""
        if not batch.completions:
            return
        # One copy, since each makes the host wait for a GPU.
        pieces = list(objective.log_probs.values())
        on_host = torch.cat(pieces).cpu().split(list(map(len, pieces))) if pieces else ()
        own = {index: it.numpy() for index, it in zip(objective.log_probs, on_host, strict=True)}
        found = {index: it for theirs in self._engine.ranks.gather(own) for index, it in theirs.items()}
        old = [found[index] for index in range(len(batch.completions))]
        batch.completions = [
            dataclasses.replace(it, old_log_probs=log_probs)
            for it, log_probs in zip(batch.completions, old, strict=True)
        ]
        differences = np.abs(np.concatenate(old) - np.concatenate(sampled.log_probs))
        batch.metrics[SAMPLING_DIFFERENCE_KEY] = float(differences.max())
        if differences.mean() > _LARGE_SAMPLING_DIFFERENCE and not self._has_warned_of_sampler:
            self._has_warned_of_sampler = True
            logger.warning(
                f"A token's log-probability differs by {differences.mean():.2g} on average between sampling and"
                " training, which biases the gradient."
                "\nFix: Use --base_matmul exact, a wider --dtype, or a higher --temperature."
            )


class _ReferencePolicy:
    """The KL penalty's reference: the adapter switched off, or an initial adapter as it began.

    The live model is turned into it for a while, so that no second model is held.
    """

    def __init__(self, engine: EngineCore, checkpoint: Path | None) -> None:
        """A run that starts from an adapter takes it from its `checkpoint` or, with none, from the live model."""
        self._engine = engine
        self._weights: dict[str, Tensor] = {}
        if engine.plan.settings.adapter.init_adapter and checkpoint:
            with np.load(checkpoint / _REFERENCE_ADAPTER_FILE, allow_pickle=False) as stored:
                self._weights = {name: torch.from_numpy(stored[name]) for name in engine.trainable}
        elif engine.plan.settings.adapter.init_adapter:
            self._weights = self._live_weights()

    def checkpoint_files(self) -> dict[str, bytes]:
        """The initial adapter, which may be gone by the time the run resumes."""
        if not self._weights:
            return {}
        buffer = io.BytesIO()
        np.savez(buffer, **{name: it.float().numpy() for name, it in self._weights.items()})  # type: ignore[arg-type]
        return {_REFERENCE_ADAPTER_FILE: buffer.getvalue()}

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """All ranks enter it together, for passes with no gradient."""
        if not self._weights:
            with self._engine.adapter_disabled():
                yield
            return
        policy = self._live_weights()
        self._set_weights(self._weights)
        try:
            yield
        except StopRequested:  # All ranks have it, and will save the policy.
            self._set_weights(policy)
            raise
        self._set_weights(policy)

    def _live_weights(self) -> dict[str, Tensor]:
        gather = self._engine.strategy.gather
        return {name: gather(it).to("cpu", copy=True) for name, it in self._engine.trainable.items()}

    def _set_weights(self, weights: Mapping[str, Tensor]) -> None:
        strategy = self._engine.strategy
        strategy.release()
        strategy.restore((it, weights[name], {}) for name, it in self._engine.trainable.items())
