"""The share of predicted queries that return the right rows from geography.sqlite.

    python benchmarks/quality/execution_accuracy.py DATA_FOLDER PREDICTIONS.jsonl

Queries may only read, and each has a time limit. Row order never counts. `execution_accuracy` compares sets of rows;
`counting_repeats` also asks that each row comes as often as in the reference's result.
"""

import argparse
import json
import sqlite3
import time
from collections import Counter
from contextlib import closing
from pathlib import Path

SECONDS = 5.0
MOST_ROWS = 100_000
_READING = (sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION, sqlite3.SQLITE_RECURSIVE)


def run(database, query, seconds=SECONDS):
    """The rows with their counts, or None where the query is no single SELECT that ends in time."""
    deadline = time.monotonic() + seconds
    with closing(sqlite3.connect(f"{Path(database).resolve().as_uri()}?mode=ro", uri=True)) as connection:
        connection.set_authorizer(lambda action, *_: sqlite3.SQLITE_OK if action in _READING else sqlite3.SQLITE_DENY)
        connection.set_progress_handler(lambda: time.monotonic() > deadline, 1000)
        try:
            cursor = connection.execute(query)
            rows = cursor.fetchmany(MOST_ROWS + 1)
        except (sqlite3.Error, ValueError):
            return None
        return Counter(rows) if cursor.description and len(rows) <= MOST_ROWS else None


def score(database, predictions, references):
    counts = Counter()
    for prediction, reference in zip(predictions, references, strict=True):
        wanted = run(database, reference)
        found = run(database, prediction or "")
        if wanted is None:
            raise SystemExit(f"A reference does not run on {database}: {reference}")
        counts["execution_accuracy"] += found is not None and set(found) == set(wanted)
        counts["counting_repeats"] += found == wanted
        counts["queries_that_run"] += found is not None
        counts["references_with_no_rows"] += not wanted
    return {name: count / len(references) for name, count in counts.items()}


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("predictions", type=Path, help="what `batchwright predict` wrote")
    options = parser.parse_args(arguments)
    with options.predictions.open(encoding="utf-8") as file:
        rows = [json.loads(line) for line in file]
    predictions, references = ([row[name] for row in rows] for name in ("prediction", "completion"))
    figures = score(options.data / "geography.sqlite", predictions, references)
    stopped = sum(bool(row["prediction_stopped"]) for row in rows) / len(rows)
    print(json.dumps({"rows": len(rows), **figures, "stopped": stopped}, indent=2))


if __name__ == "__main__":
    main()
