"""The rule catalogue, for `batchwright explain` and as docs/rules.md.

To write the page again: python -m batchwright.reports.check_rules docs/rules.md
"""

import sys
import textwrap
from pathlib import Path

from rich.text import Text

from batchwright.checks.catalogue import Rule, rules

_INTRODUCTION = """# Rules

<!-- Generated from src/batchwright/checks/catalogue.toml: python -m batchwright.reports.check_rules docs/rules.md -->

What [`batchwright check`](check.md) looks for, in the order in which it reports. `batchwright explain RULE` prints an
entry. Every example runs as a test, with a tiny `model` of the kind named, its `tokenizer`, `texts` (strings), `pairs`
(of a prompt and an answer), sound tokenized `rows` with their `collator`, and `args`. Where an example calls no
`train()`, it is followed by:

```python
Trainer(model, args, collator, rows, eval_rows).train()
```
"""


def rule_text(rule: Rule) -> Text:
    return Text.assemble(
        (f"{rule.name}\n", "bold"),
        textwrap.fill(f"{rule.summary} {' '.join(rule.explanation.split())}", 100),
        (f"\n\nBad ({rule.setting} model)\n", "bold red"),
        textwrap.indent(rule.bad, "    "),
        ("\n\nGood\n", "bold green"),
        textwrap.indent(rule.good, "    "),
    )


def rule_list() -> str:
    return "\n".join(f"{rule.name:<29}{rule.summary}" for rule in rules().values())


def rules_markdown() -> str:
    table = ["| Rule | Fault |", "|---|---|", *(f"| [{r.name}](#{r.name}) | {r.summary} |" for r in rules().values())]
    return "\n".join([_INTRODUCTION, *table, "", *map(_section, rules().values())])


def _section(rule: Rule) -> str:
    devices = f", `--processes {rule.processes}`" * (rule.processes > 1)
    return (
        f"## {rule.name}\n\n{textwrap.fill(' '.join([rule.summary, *rule.explanation.split()]), 120)}\n\n"
        f"Bad ({rule.setting} model{devices}):\n\n```python\n{rule.bad}\n```\n\nGood:\n\n```python\n{rule.good}\n```\n"
    )


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(rules_markdown(), encoding="utf-8", newline="\n")
