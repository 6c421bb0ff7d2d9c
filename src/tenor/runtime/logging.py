"""Tenor's logger, and users' text made safe for a terminal."""

import logging
import re
import sys

_CONTROL_CHARACTERS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Spell out the characters that a terminal would obey instead of showing."""
    return _CONTROL_CHARACTERS.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


class _StderrHandler(logging.Handler):
    """Looks `sys.stderr` up for each record, since progress bars and notebooks replace it."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            print(printable(self.format(record)), file=sys.stderr, flush=True)
        except (OSError, ValueError):
            self.handleError(record)


logger = logging.getLogger("tenor")
logger.addHandler(_StderrHandler())
# As in transformers: a program that configures the root logger should not see each line twice.
logger.propagate = False
# This module is imported on first use, which may be after the program has chosen a level.
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)
