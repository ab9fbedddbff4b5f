"""The stored file is the same, byte for byte, however many processes encode its rows."""

import json
import pickle
import random
import threading
from concurrent.futures import Future
from dataclasses import replace

import pytest

from batchwright.data import reading
from batchwright.dataset import serving, workers
from batchwright.errors import BatchwrightError
from support import tiny
from support.encoding import hire_at_once, new_tokenizer, prepared, questions, source_of, tiny_source


def text(draw, most=12):
    return " ".join(draw.choices(tiny.WORDS, k=draw.randint(2, most)))


def chat(draw, number):
    roles = ["user", "assistant"] * draw.randint(1, 3)
    system = {"role": "system", "content": "be brief" if number != 30 else "be long"}
    return {"messages": [system, *({"role": role, "content": text(draw) + "</s>" * (number > 20)} for role in roles)]}


def tagged(draw, _):
    words = text(draw, 40).split()
    return {"tokens": words, "tags": draw.choices(["O", "B-CITY"], k=len(words))}


# Some rows are cut, and what causes a notice lies in the chunks of workers alone.
TASKS = {
    "generate": ("llama", lambda draw, n: {"prompt": text(draw, 40) + "\n" * (n != 9), "completion": text(draw)}, {}),
    "seq2seq": ("t5", lambda draw, _: {"prompt": text(draw, 40) + " 漢", "completion": text(draw)}, {}),
    "chat": ("llama", chat, {"max_length": 160}),
    "classify": ("bert", lambda draw, _: {"text": text(draw, 40), "label": draw.choice("abc")}, {}),
    "tag": ("bert", tagged, {}),
    "prefer": ("llama", lambda draw, _: {"prompt": text(draw), "chosen": text(draw), "rejected": "no"}, {}),
    "thumbs": ("llama", lambda draw, n: {"prompt": text(draw), "completion": text(draw), "label": n % 9 > 0}, {}),
    "text": ("llama", lambda draw, _: {"text": text(draw, 80)}, {}),
    "masked text": ("bert", lambda draw, _: {"text": text(draw, 80)}, {}),
}


class Copy:
    """A worker without the seconds that a new interpreter takes: it too has only what was pickled."""

    def __init__(self, setup, *_):
        self._compute, self.backlog = pickle.loads(setup.read_bytes())(), 0

    def send(self, file):
        serving.answer(self._compute, file)
        answer = Future()
        answer.set_result(serving.DONE)
        return answer


@pytest.fixture
def outcome(monkeypatch, tmp_path_factory):
    monkeypatch.setattr(reading, "_BATCH_ROWS", 7)

    def of(model, data, **options):
        cache = tmp_path_factory.mktemp("cache")
        monkeypatch.setenv("BATCHWRIGHT_CACHE", str(cache))
        dataset = prepared(model, data, **options)
        files = {path.name: path.read_bytes() for path in cache.rglob("*.arrow")}
        return files, dataset.fingerprint, dataset.summary

    return of


def rows_file(folder, make_row):
    draw = random.Random(0)
    lines = [json.dumps(make_row(draw, number)) for number in range(60)]
    lines[11], lines[40] = lines[11][:-1], json.dumps(dict.fromkeys(make_row(draw, 0)))
    (path := folder / "rows.jsonl").write_text("\n".join(lines), encoding="utf-8")
    return path


@pytest.mark.parametrize(("task", "kind"), [*((task, Copy) for task in TASKS), ("chat", None)])
def test_workers_store_and_say_what_one_process_does(task, kind, outcome, monkeypatch, tmp_path):
    model, make_row, more = TASKS[task]
    path, options = rows_file(tmp_path, make_row), {"max_length": 48, "bad_rows": "skip"} | more
    alone = outcome(model, path, **options)
    assert any("line 12" in notice and "line 41" in notice for notice in alone[2].notices)
    hire_at_once(monkeypatch, 1, kind)
    sent, send = [], workers._Worker.send
    monkeypatch.setattr(workers._Worker, "send", lambda self, file: sent.append(file) or send(self, file))
    assert outcome(model, path, **options) == alone
    assert len(sent) >= 2


@pytest.mark.parametrize("task", sorted(TASKS.keys() - {"thumbs"}))  # KTO borrows answers within a batch
def test_the_findings_of_the_chunks_add_up_to_those_of_the_whole(task, outcome, monkeypatch, tmp_path):
    model, make_row, more = TASKS[task]
    path, options = rows_file(tmp_path, make_row), {"max_length": 48, "bad_rows": "skip"} | more
    chunked = outcome(model, path, **options)
    monkeypatch.setattr(reading, "_BATCH_ROWS", 1000)
    assert outcome(model, path, **options)[1:] == chunked[1:]


def test_the_first_bad_row_is_the_one_reported(outcome, monkeypatch, tmp_path):
    class Failing(Copy):
        def send(self, file):
            answer = Future()
            answer.set_result(b"")
            return answer

        def last_words(self):
            return "a bad row"

    hire_at_once(monkeypatch, 1, Failing)
    with pytest.raises(BatchwrightError, match=r"rows\.jsonl, line 12: broken JSON"):
        outcome("llama", rows_file(tmp_path, TASKS["generate"][1]))


def test_a_loaded_model_stays_here(outcome, monkeypatch):
    hire_at_once(monkeypatch, 1, Copy)
    model = tiny.model("llama")
    model.unpicklable = threading.Lock()
    _, _, summary = outcome(replace(tiny_source("llama"), loaded=model), questions(30))
    assert not any("Worker" in notice for notice in summary.notices)


def test_a_tokenizer_that_pickling_changes_is_not_given_to_workers_and_the_user_is_told(outcome, monkeypatch):
    source = source_of(tiny_source("llama").config, new_tokenizer("llama"))
    source.tokenizer.backend_tokenizer.encode_special_tokens = True
    monkeypatch.setattr(source.tokenizer, "split_special_tokens", True)
    files, *_ = outcome(source, questions(30))
    hire_at_once(monkeypatch, 1, Copy)
    same_files, _, summary = outcome(source, questions(30))
    assert same_files == files
    assert any("a copy of the tokenizer differs" in notice for notice in summary.notices)
