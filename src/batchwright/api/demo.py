"""`batchwright demo`: teach a small model the SQL of one schema, and compare its answers before and after."""

from dataclasses import dataclass
from pathlib import Path

from batchwright.api.predict import predict
from batchwright.api.train import train

_DATA = Path(__file__).parents[1] / "demo_data"
_PROMPT = """bikes(id, model, kind, color, price)
stations(id, name, city, docks)
rides(id, bike_id, station_id, year, minutes)
Question: {question}
SQL: """
_EXAMPLES = {"input": _PROMPT, "target": "sql", "max_target_length": 32}


@dataclass(frozen=True)
class Comparison:
    question: str
    reference: str
    before: str
    after: str


def run_demo(model: str, output_dir: Path, *, overwrite: bool) -> list[Comparison]:
    run = {"output_dir": output_dir, "overwrite": overwrite, "batch_size": 8, "epochs": 3, "metric_rows": 0}
    train(model, _DATA, **_EXAMPLES, **run)
    before = predict(model, _DATA / "eval.jsonl", **_EXAMPLES)  # type: ignore[arg-type]
    after = predict(output_dir, _DATA / "eval.jsonl")
    assert before is not None and after is not None
    return [
        Comparison(old["question"], old["sql"], old["prediction"], new["prediction"])
        for old, new in zip(before, after, strict=True)
    ]
