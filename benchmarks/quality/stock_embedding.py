"""Train with sentence-transformers' own trainer, with the settings of a Batchwright run, and score both alike.

python benchmarks/quality/stock_embedding.py DATA/retrieval RUN
"""

import argparse
import json
import tempfile
from pathlib import Path

import datasets
import sentence_transformers as st
import torch
from sentence_transformers.sentence_transformer import evaluation, losses


class LittlePadding(losses.MultipleNegativesRankingLoss):
    """The same loss. Texts of like length go through the model together, which is several times faster on a CPU."""

    def forward(self, columns: list[dict], labels: torch.Tensor) -> torch.Tensor:
        return self.compute_loss_from_embeddings(list(map(self._vectors, columns)), labels)

    def _vectors(self, column: dict) -> torch.Tensor:
        lengths, order = column["attention_mask"].sum(1).sort()
        parts = [
            {name: value[rows, : own[-1]] if torch.is_tensor(value) else value for name, value in column.items()}
            for rows, own in zip(order.split(8), lengths.split(8), strict=True)
        ]
        return torch.cat([self.model(part)["sentence_embedding"] for part in parts])[order.argsort()]


def pairs(path: Path) -> datasets.Dataset:
    return datasets.Dataset.from_json(str(path)).select_columns(["query", "positive"])


def scores(model: st.SentenceTransformer, rows: datasets.Dataset) -> str:
    queries, corpus = ({str(row): text for row, text in enumerate(rows[name])} for name in ("query", "positive"))
    found = evaluation.InformationRetrievalEvaluator(queries, corpus, {row: {row} for row in queries})(model)
    return ", ".join(f"{name} {found[f'cosine_{name}']:.3f}" for name in ("recall@1", "recall@10", "mrr@10", "ndcg@10"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("run", type=Path)
    arguments = parser.parse_args()
    record = json.loads((arguments.run / "batchwright.json").read_text(encoding="utf-8"))
    settings = record["settings"]
    held_out = pairs(arguments.data / "eval.jsonl")
    model = st.SentenceTransformer(record["model"])
    print("before:", scores(model, held_out), flush=True)
    print("Batchwright:", scores(st.SentenceTransformer(str(arguments.run)), held_out), flush=True)
    same = {name: settings[name] for name in ("learning_rate", "max_steps", "weight_decay", "max_grad_norm", "seed")}
    with tempfile.TemporaryDirectory() as folder:
        options = st.SentenceTransformerTrainingArguments(
            folder,
            per_device_train_batch_size=settings["batch_size"],
            lr_scheduler_type=settings["schedule"],
            warmup_steps=settings["warmup"],
            bf16=settings["precision"] == "bf16",
            use_cpu=not torch.cuda.is_available(),
            save_strategy="no",
            report_to="none",
            **same,
        )
        rows = pairs(arguments.data / "train.jsonl")
        loss = LittlePadding(model)
        st.SentenceTransformerTrainer(model, options, rows, loss=loss).train()
    print("sentence-transformers:", scores(model, held_out))


if __name__ == "__main__":
    main()
