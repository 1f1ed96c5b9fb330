from tests.vision.runs import album, seeing  # noqa: F401
