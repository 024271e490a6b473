"""SPEEDTUNE_DISABLE, which turns tuning off without an edit to the script."""

import os

from speedtune.common import parsers

_NAME = "SPEEDTUNE_DISABLE"


def is_disabled() -> bool:
    return parsers.boolean(_NAME, os.environ.get(_NAME, "").strip() or False)
