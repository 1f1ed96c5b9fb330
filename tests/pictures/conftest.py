from tests.pictures.runs import album, seeing  # noqa: F401
