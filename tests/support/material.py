"""Where the real data and scripts lie that are no part of the project."""

import os
from pathlib import Path

SHARED = Path(os.environ.get("BATCHWRIGHT_SHARED", Path(__file__).parents[3] / "shared"))
