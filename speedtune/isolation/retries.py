"""A second try for a check, since a read may fail once and then work, as over a network."""

import logging
import time
from collections.abc import Callable
from typing import TypeVar

from speedtune.errors import Unmeasurable, WorkloadError, last_line
from speedtune.records.measurements import TrialFailed

logger = logging.getLogger(__name__)

T = TypeVar("T")
_PAUSE_SECONDS = 0.1


def try_twice(
    attempt: Callable[[], T], passed: list[str], between: Callable[[], None] | None = None
) -> T:
    """Calls `attempt` once more if the dataset raises an error in it.

    If that works, the error is added to `passed`. Otherwise it is raised, since whatever went wrong
    the second time may only follow from it.
    """
    try:
        return attempt()
    except WorkloadError as error:
        logger.debug("Trying again after %s", last_line(error))
        time.sleep(_PAUSE_SECONDS)
        try:
            if between:
                between()
            result = attempt()
        except (WorkloadError, TrialFailed, Unmeasurable) as second:
            logger.debug("The second try failed too: %s", last_line(second))
            raise error from None
        passed.append(last_line(error))
        return result
