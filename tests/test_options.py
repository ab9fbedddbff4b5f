from pathlib import Path

import pytest

from batchwright import BatchwrightError
from batchwright.options import DataOptions, build, refuse_unknown


def test_values_are_taken_as_yaml_and_python_give_them():
    options = build(DataOptions, {"input": 1, "eval_fraction": "1e-1", "max_rows": 5.0, "chat_template": Path("t")})
    assert (options.input, options.eval_fraction, options.max_rows, options.chat_template) == (("1",), 0.1, 5, "t")


@pytest.mark.parametrize(
    ("name", "value", "cure"),
    [
        ("task", "summarise", "one of: generate"),
        ("max_rows", 2.5, "a whole number"),
        ("max_rows", True, "a whole number"),
        ("eval_fraction", 1, "less than 1"),
        ("eval_fraction", float("nan"), "a number"),
        ("as_chat", "no", "true or false"),
        ("target", {"text": None}, "quote a template"),
    ],
)
def test_a_wrong_value_is_refused_with_what_would_do(name, value, cure):
    with pytest.raises(BatchwrightError, match=cure):
        build(DataOptions, {name: value})


def test_a_misspelt_option_gets_the_nearest_name():
    with pytest.raises(BatchwrightError, match="Did you mean 'max_length'"):
        refuse_unknown({"max_len": 5}, [DataOptions])
