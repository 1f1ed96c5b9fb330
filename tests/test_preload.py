"""A fork server hides an ImportError in what it preloads. Each rank then imports the rest itself, which is slow."""

import sys

from tests.ranks import CONTEXT


def exit_unless_preloaded():
    sys.exit("tests.preload" not in sys.modules)


def test_a_rank_starts_with_the_libraries_imported():
    process = CONTEXT.Process(target=exit_unless_preloaded)
    process.start()
    process.join()
    assert process.exitcode == 0
