"""Progress and results, for people."""

import importlib
import random

# Importing rich draws from Python's global generator, which a script may have seeded already.
_state = random.getstate()
importlib.import_module("rich.style")
random.setstate(_state)
