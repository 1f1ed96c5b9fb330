from tests.vision.runs import image_index, seeing  # noqa: F401
