"""Rows for the scripts beside this file. Each script is sound, unless its argument names a fault to put in."""

import sys

FAULT = sys.argv[1] if len(sys.argv) > 1 else ""
PLACES = ["city", "river state", "capital of the state", "state in which the city and the river are"]
PAIRS = [(f"question: what is {i} in the {PLACES[i % 4]}? answer:", f" the {PLACES[i % 3]} {i * 7}") for i in range(48)]
REVIEWS = [f"card {i} was {'good' if i % 2 else 'bad'}{' and not my money' * (i % 3)}" for i in range(48)]
MOODS = [i % 2 for i in range(48)]
