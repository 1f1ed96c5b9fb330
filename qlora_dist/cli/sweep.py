"""`qlora-dist sweep`"""

import functools

from qlora_dist.config.commands.sweep import SweepSettings
from qlora_dist.config.parsing.parser import parse_settings
from qlora_dist.errors import ExitCode
from qlora_dist.runtime import launch
from qlora_dist.runtime.logs import quiet_imports
from qlora_dist.runtime.stop import StopListener
from qlora_dist.sweep.trials import make_trial, refuse_repeats

DESCRIPTION = (
    "Train once for each combination of --grid, each in a folder of output_dir, and name the best."
    " Run it again, and it goes on where it was."
)


def main(argv: list[str]) -> int:
    with StopListener().catching_signals() as listener:
        parse = functools.partial(
            parse_settings, argv, command="sweep", description=DESCRIPTION, extra=SweepSettings
        )
        whole = parse(defaults={"base_model": "-", "dataset": "-"})  # The grid may name these.
        trials = [make_trial(point, parse(overrides=point).settings) for point in whole.extra.points]
        refuse_repeats(trials)
        launch.refuse_unconnected_processes()
        with quiet_imports():
            from qlora_dist.sweep.run import check_trials, conclude, run_trials

        if whole.extra.check:
            check_trials(trials)
            return ExitCode.FINISHED
        standings = run_trials(whole.settings, trials, listener, whole.config_file)
    return conclude(whole.settings, standings)
