import pytest

from tests import ranks


@pytest.fixture(scope="session")
def served_run(base, tmp_path_factory):
    """An adapter whose prompts have a system prompt that only the run knows."""
    flags = base | {"max_steps": 2, "learning_rate": 3e-2, "system_prompt": "Count."}
    return ranks.train(tmp_path_factory.mktemp("served") / "run", **flags).succeeded().folder
