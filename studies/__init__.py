"""The measurements behind docs/benchmarks.md. Run each from the project's root, as a module:

    python -m studies.search.picks

The studies share their workloads, the simulator, the emulator and the servers with the tests.
Importing this package makes those modules of tests/support importable.
"""

import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
DOCS = ROOT / "docs"
RESULTS = ROOT / "studies" / "results"

sys.path.insert(0, str(ROOT / "tests" / "support"))
