"""What keeps the source readable, beside the layers that import-linter holds."""

import graphlib
import re
from pathlib import Path

import grimp

ROOT = Path(__file__).parents[1]


def test_no_modules_import_each_other_even_inside_a_function():
    graph = grimp.build_graph("qlora_dist", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert "qlora_dist.engine.core" in imports["qlora_dist.training.trainer"]
    graphlib.TopologicalSorter(imports).prepare()


def test_the_path_to_the_optimizers_step_names_code_that_exists():
    text = (ROOT / "docs" / "architecture.md").read_text()
    steps = re.findall(r"^\| \d+ \| `(.+?)` \| (.+?) \|", text, re.MULTILINE)
    assert 0 < len(steps) <= 10
    for path, names in steps:
        source = (ROOT / "qlora_dist" / path).read_text()
        assert all(f"def {name}(" in source for name in re.findall(r"(\w+)`", names)), path
