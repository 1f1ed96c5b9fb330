"""Long lists of cases, of which `make test` runs a few and `make test-all` the rest."""

import pytest


def as_param(case):
    if isinstance(case, type(pytest.param())):
        return case
    return pytest.param(*(case if isinstance(case, tuple) else [case]))


def sweep(cases, usual):
    """For `parametrize`. A case is a value, a tuple of arguments or a `pytest.param`."""
    cases = [as_param(case) for case in cases]
    usual = [as_param(case).values for case in usual]
    assert all(values in [case.values for case in cases] for values in usual)
    return [
        case
        if case.values in usual
        else pytest.param(*case.values, id=case.id, marks=[*case.marks, pytest.mark.exhaustive])
        for case in cases
    ]
