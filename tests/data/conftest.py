import pytest
from transformers import AutoTokenizer

from tests.data.runs import Preparer
from tests.tiny import tiny_tokenizer


@pytest.fixture
def prepare(tmp_path):
    return Preparer(tmp_path, tiny_tokenizer())


@pytest.fixture(scope="session")
def smol_tokenizer():
    """A real vocabulary, whose tokens can span a boundary."""
    return AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
