"""The tensors and the optimizer's state, saved and loaded with no run around them."""

import copy

import pytest
import torch
from transformers import AutoModelForCausalLM

from qlora_dist.checkpoint.folder import RunFolder
from qlora_dist.checkpoint.format import TrainingState
from qlora_dist.checkpoint.resume import find_resume_state, find_whole_state, restore_tensors
from qlora_dist.checkpoint.write import previous_state_path, save_state
from qlora_dist.distributed.ranks import Ranks
from qlora_dist.distributed.strategy import DDPStrategy, ParallelLayout
from qlora_dist.errors import InputError
from tests.checkpoint.test_folder import FORMAT_1
from tests.runtime.outcomes import contents, flip_last_bit


class Loop:
    def __init__(self):
        self.model = AutoModelForCausalLM.from_pretrained(FORMAT_1 / "model", dtype=torch.float32)
        self.trainable = dict(self.model.named_parameters())
        self.strategy = DDPStrategy(ParallelLayout("single"), Ranks.alone())
        self.strategy.optimizer = torch.optim.AdamW(self.trainable.values())

    def step(self):
        ids = torch.arange(8)[None]
        self.model(ids, labels=ids).loss.backward()
        self.strategy.optimizer.step()
        self.strategy.optimizer.zero_grad()
        return self

    def save(self, folder, is_adapter=False):
        save_state(
            folder,
            self.strategy,
            self.trainable,
            TrainingState(),
            {"loop.json": b"{}"},
            is_adapter=is_adapter,
        )

    def load(self, folder):
        found = find_whole_state(folder, self.strategy.ranks)
        restore_tensors(found, self.strategy, self.trainable, self.model, "Load it into its own model.")
        return found


@pytest.mark.parametrize("is_adapter", [True, False])
def test_a_loop_goes_on_from_the_state_that_replaced_another(tmp_path, is_adapter):
    unbroken, resumed, folder = Loop(), Loop(), tmp_path / "new" / "state"
    for _ in range(2):
        unbroken.step().save(folder, is_adapter)
    assert [path.name for path in folder.parent.iterdir()] == ["state"]
    assert (resumed.load(folder) / "loop.json").read_bytes() == b"{}"
    torch.testing.assert_close(resumed.step().trainable, unbroken.step().trainable, rtol=0, atol=0)


def test_a_kill_between_the_renames_leaves_the_earlier_state(tmp_path):
    Loop().step().save(tmp_path / "state")
    previous = (tmp_path / "state").rename(previous_state_path(tmp_path / "state"))
    assert Loop().load(tmp_path / "state") == previous


def test_the_users_files_are_not_replaced(tmp_path):
    Loop().save(tmp_path / "state")
    (tmp_path / "state" / "notes.txt").write_text("mine")
    before = contents(tmp_path)
    for folder in (tmp_path, tmp_path / "state", tmp_path / "state" / "notes.txt"):
        with pytest.raises(InputError, match="other files than a saved state"):
            Loop().save(folder)
    assert contents(tmp_path) == before


def test_a_state_that_is_damaged_or_of_another_model_changes_nothing(tmp_path):
    Loop().step().save(tmp_path / "state")
    other = Loop()
    del other.trainable["model.norm.weight"]
    before = copy.deepcopy(other.trainable)
    with pytest.raises(InputError, match="which this model lacks"):
        other.load(tmp_path / "state")
    flip_last_bit(next(tmp_path.glob("state/*.safetensors")))
    with pytest.raises(InputError, match="fails its checksum"):
        other.load(tmp_path / "state")
    torch.testing.assert_close(other.trainable, before, rtol=0, atol=0)


def test_a_run_does_not_resume_from_a_state(tmp_path):
    Loop().save(tmp_path / "state")
    with pytest.raises(InputError, match="no run's checkpoint"):
        find_resume_state(RunFolder(tmp_path, Ranks.alone(), [0]), str(tmp_path / "state"))
