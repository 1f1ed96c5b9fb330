"""Long lists of cases, of which `make test` runs a few and `make test-all` the rest."""

import pytest


def sweep(cases, usual):
    """For `parametrize`. A case that is a tuple gives several arguments."""
    assert all(it in cases for it in usual)
    return [
        pytest.param(
            *(case if isinstance(case, tuple) else [case]),
            marks=() if case in usual else pytest.mark.exhaustive,
        )
        for case in cases
    ]
