"""What the fork server of ranks with an emulated GPU imports."""

from tests.gpu import emulator

emulator.install()

import tests.preload  # noqa: E402, F401
