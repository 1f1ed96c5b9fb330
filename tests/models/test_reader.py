"""Any part of any tensor, against transformers' own loading."""

import itertools
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from qlora_dist.errors import InputError
from qlora_dist.models.load import WeightReader
from qlora_dist.models.skeleton import build_empty_model
from qlora_dist.models.weight_files import WeightFiles
from tests import tiny


def reader_of(folder, files=None, **config):
    skeleton = build_empty_model(AutoConfig.from_pretrained(folder, **config), torch.float32)
    return WeightReader(
        WeightFiles(files or sorted(Path(folder).glob("*.safetensors")), skeleton.config), skeleton
    )


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    """Stored one expert at a time, and fused in the model."""
    return tiny.save_tiny_model(tmp_path_factory.mktemp("mixtral"), "mixtral", num_local_experts=4)


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_slices_equal_the_whole(family, request):
    folder = request.getfixturevalue(family)
    reader = reader_of(folder)
    for name, expected in AutoModelForCausalLM.from_pretrained(folder, dtype="auto").state_dict().items():
        size = expected.numel()
        cuts = [0, 1, size // 3 + 1, size - 5, size]  # Inside rows, and inside experts.
        parts = [reader.read(name, start, stop) for start, stop in itertools.pairwise(cuts)]
        torch.testing.assert_close(torch.cat(parts), expected.flatten(), rtol=0, atol=0)
        torch.testing.assert_close(reader.read_tensor(name), expected, rtol=0, atol=0)


def test_the_fingerprint_follows_the_content_and_not_the_files(llama, tmp_path):
    tensors = load_file(Path(llama, "model.safetensors"))
    files = [tmp_path / "b.safetensors", tmp_path / "a.safetensors"]

    def fingerprint():
        for number, path in enumerate(files):
            save_file(dict(list(tensors.items())[number::2]), path)
        return reader_of(llama, files).files.fingerprint()

    assert fingerprint() == reader_of(llama).files.fingerprint()
    tensors["model.layers.1.mlp.up_proj.weight"][77, 3] += 1
    assert fingerprint() != reader_of(llama).files.fingerprint()


def test_a_cut_file_is_named(llama, tmp_path):
    path = tmp_path / "cut.safetensors"
    path.write_bytes(Path(llama, "model.safetensors").read_bytes()[:-100])
    with pytest.raises(InputError, match=r"cut\.safetensors is damaged"):
        reader_of(llama, [path])


def test_the_wrong_config_is_refused(llama):
    with pytest.raises(InputError, match=r"\[128, 64\] in the weight files, and \[96, 64\] by config"):
        reader_of(llama, intermediate_size=96).read_tensor("model.layers.0.mlp.up_proj.weight")


@pytest.mark.parametrize(
    ("config", "lost", "message"),
    [
        ({}, ".experts.2.w1.", "lack experts"),
        ({}, ".w3.", "lack experts"),
        ({"intermediate_size": 96}, "nothing", "in the weight files"),
    ],
)
def test_experts_that_do_not_add_up_are_refused(mixtral, tmp_path, config, lost, message):
    tensors = load_file(Path(mixtral, "model.safetensors"))
    save_file({name: tensor for name, tensor in tensors.items() if lost not in name}, tmp_path / "some")
    with pytest.raises(InputError, match=message):
        reader_of(mixtral, [tmp_path / "some"], **config).read_tensor(
            "model.layers.0.mlp.experts.gate_up_proj"
        )
