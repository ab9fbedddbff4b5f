import pytest

from batchwright.run.folder import RunFolder
from support import coupled, training
from support.runs import sentence

TAGGED = [{"tokens": sentence(number, 12).split(), "tags": ["O", "B-X"] * 6} for number in range(4)]
ASKED = [{"question": "which", "context": "the city", "answers": answer} for answer in ("city", "", "the")]
PREFIXES = {"task": "embed", "input": "question: {query}", "target": "answer: {positive}"}


def unchanged(task, _):
    return task


# What gives a run the defaults of the release before.
EARLIER = {
    "simpo": {"tasks.prefer._SIMPO_BETA": 0.1},
    "tag": {"tasks.tag.Tag.as_saved": unchanged},
    "extract": {"tasks.extract.Extract.as_saved": unchanged},
    "embed": {
        "tasks.embed.Embed.as_saved": unchanged,
        "tasks.embed.Embed.for_new_run": lambda task, _, columns, __: (task, columns),
    },
}
JOBS = {
    "simpo": ("llama", coupled.pairs(), {"loss": "simpo"}),
    "tag": ("bert", TAGGED, {"max_length": 8}),
    "extract": ("bert", ASKED, {"task": "extract"}),
    "embed": ("bert", coupled.matches(), PREFIXES),
}


@pytest.mark.parametrize("name", JOBS)
def test_a_run_resumes_with_the_defaults_that_it_began_with(name, tiny_folder, tmp_path, monkeypatch):
    kind, rows, options = JOBS[name]
    options = options | {"max_steps": 2, "eval_fraction": 0}
    with monkeypatch.context() as patch:
        for target, value in EARLIER[name].items():
            patch.setattr(f"batchwright.{target}", value)
        training.train(tiny_folder(kind), rows, tmp_path / "whole", **options)
        training.train(tiny_folder(kind), rows, tmp_path / "parted", stop_after=1, **options)
    training.train(tiny_folder(kind), rows, tmp_path / "parted", resume=True, **options)
    assert training.same_weights(tmp_path / "whole", tmp_path / "parted")
    whole, parted = (RunFolder(tmp_path / folder).record().recipe.to_json() for folder in ("whole", "parted"))
    assert whole == parted
