"""Run torchrun's or accelerate's module, without the traceback under which it buries a rank's own message.

The ranks get their arguments as they were typed.
"""

import logging
import os
import runpy
import signal
import sys

if __name__ == "__main__":
    # A shell starts background commands with Ctrl-C ignored.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    # Ctrl-C comes from the terminal and from the script, and the second may land inside a log call.
    logging.raiseExceptions = False
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.elastic.utils import macros

    # torchrun reads each argument as a template, and has no switch for that: $$ becomes $, $local_rank a number.
    # Doubling each $ won't do, since accelerate starts some runs without torchrun.
    macros.substitute = lambda arguments, _local_rank: list(arguments)

    # A run that has saved and stopped is no failure.
    logging.getLogger(SignalException.__module__).addFilter(
        lambda line: "(exitcode: 75)" not in line.getMessage()
    )
    del sys.argv[0]
    code = 0
    try:
        runpy.run_module(sys.argv[0], run_name="__main__")
    except (ChildFailedError, SignalException):
        code = 1
    sys.stdout.flush()
    sys.stderr.flush()
    # A rendezvous thread that is still in torch's C++ as Python shuts down would abort a job that has finished.
    os._exit(code)
