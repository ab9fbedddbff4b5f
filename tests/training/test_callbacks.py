import pytest
import transformers

from batchwright.errors import BatchwrightError
from support import training

RUN = {"max_steps": 6, "batch_size": 4, "eval_every": 0, "eval_fraction": 0.25}


@pytest.mark.parametrize("processes", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_callbacks_hear_each_step_and_one_ends_the_run_with_a_scored_model(processes, model, data, out):
    heard = []
    callbacks = [lambda line: line["step"] == 3, heard.append, lambda line: 17]
    result, _ = training.train(model("llama"), data("llama"), out, callbacks=callbacks, processes=processes, **RUN)
    assert heard == training.steps(out) and len(heard) == result.metrics["steps"] == 3
    assert result.metrics["eval_loss"] != result.metrics["eval_loss_before"] and training.weights(out)


def test_a_callback_that_fails_loses_no_step(model, data, tmp_path):
    training.train(model("llama"), data("llama"), tmp_path / "whole", **RUN)
    with pytest.raises(ZeroDivisionError):
        training.train(
            model("llama"), data("llama"), tmp_path / "parted", callbacks=[lambda line: 1 / (2 - line["step"])], **RUN
        )
    _, printed = training.train(model("llama"), data("llama"), tmp_path / "parted", resume=True, **RUN)
    assert "Going on after step 2" in printed and training.same_weights(tmp_path / "whole", tmp_path / "parted")


def test_a_trainers_callback_is_refused_before_any_work(model, data, out):
    with pytest.raises(BatchwrightError, match="no function"):
        training.train(model("llama"), data("llama"), out, callbacks=[transformers.EarlyStoppingCallback()])
    assert not out.exists()
