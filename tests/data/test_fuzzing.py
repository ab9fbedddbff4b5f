from itertools import islice

import fuzz_parsers
import pytest


@pytest.mark.parametrize("parser", fuzz_parsers.SAMPLES)
def test_damaged_input_gives_rows_or_a_clear_error(parser, tmp_path):
    assert list(filter(None, islice(fuzz_parsers.outcomes(parser, 0, tmp_path), 300))) == []
