"""Long lists of cases, of which `make test` runs a few and `make test-all` the rest."""

import pytest


def sampled(cases, *quick):
    """For `parametrize`. A case that is a tuple gives several arguments."""
    assert all(it in cases for it in quick)
    return [
        case
        if case in quick
        else pytest.param(*(case if isinstance(case, tuple) else [case]), marks=pytest.mark.exhaustive)
        for case in cases
    ]
