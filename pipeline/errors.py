"""The exception for bad input. Any other exception is a defect, and keeps its traceback."""


class InputError(ValueError):
    """A file, recording or argument cannot be used. The message names the cause."""
