"""Runs that earlier releases stored go on under the defaults that they began with."""

import pytest

from qlora_dist.checkpoint import migrate
from qlora_dist.config.data import DATA_RULES
from qlora_dist.config.parsing.parser import settings_from_keywords
from qlora_dist.config.settings import Settings
from qlora_dist.errors import InputError

NAMED = {"base_model": "m", "dataset": "d"}


def test_the_rules_are_no_flag_and_survive_a_change_of_the_settings():
    assert Settings.from_flat(NAMED).data.rules == DATA_RULES
    settings = migrate.as_begun(Settings.from_flat(NAMED), {}, 1).replace(seed=3)
    assert settings.data.with_source_flags({}).rules == 1
    assert "rules" not in settings.to_yaml()
    for flags in ({"rules": 2}, {"dataset": [{"path": "d", "rules": 2}]}):
        with pytest.raises(InputError, match="rules"):
            settings_from_keywords(NAMED | flags)


@pytest.mark.parametrize(
    ("rules", "stored", "given", "expected"),
    [
        (1, {}, {}, 1),
        (2, {"seed": 2}, {}, 2),
        (2, {"seed": 42}, {}, 42),
        (2, {}, {"seed": 7}, 7),
        (3, {}, {}, 42),
    ],
)
def test_a_flag_left_open_has_the_default_of_the_release_that_began_the_run(
    monkeypatch, rules, stored, given, expected
):
    monkeypatch.setattr(migrate, "FORMER_DEFAULTS", {2: {"seed": 1}, 3: {"seed": 2}})
    assert migrate.as_begun(Settings.from_flat(NAMED | given), stored, rules).optimizer.seed == expected
