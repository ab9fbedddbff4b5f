"""Write the page of rules: python -m batchwright.checks.rules docs/rules.md"""

import sys
from pathlib import Path

from batchwright.checks.report import rules_page
from batchwright.checks.rules import RULES
from batchwright.writing import write_text

if __name__ == "__main__":
    write_text(Path(sys.argv[1]), rules_page(list(RULES.values())))
