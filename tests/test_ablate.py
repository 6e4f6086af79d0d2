import csv
import statistics
from pathlib import Path

import pytest
from PIL import Image
from support import TINY_MODEL, TINY_SETS, command_json

import vqa


def test_the_tables_have_13_rows_of_means_and_a_rerun_does_only_what_is_missing(store):
    arguments = ["ablate", "--features", store, "--dataset=cocoqa", *TINY_SETS, "--epochs=1", "--seeds=2"]
    result = command_json(*arguments)
    kinds = [(kind, False) for kind in ("none", "spatial", "channel", "mixed", "hybrid")] + [("none", True)]
    expected = {(fusion, *kind) for fusion in ("mlb", "mutan") for kind in kinds} | {("none", "none", False)}
    assert {(row["fusion"], row["attention"], row["self_attention"]) for row in result["rows"]} == expected
    assert (result["split"], result["trained"]) == ("test", 26)
    for row in result["rows"]:
        scores = [vqa.evaluate(run, "test")["accuracy"] for run in row["runs"]]
        assert (row["accuracy"], row["accuracy_std"]) == pytest.approx(
            (statistics.mean(scores), statistics.stdev(scores)), abs=0.01
        )
    assert len(list(csv.DictReader(Path(result["csv"]).read_text().splitlines()))) == 13
    assert Image.open(result["chart"]).width > 500

    Path(result["rows"][3]["runs"][0], "result.json").unlink()
    again = command_json(*arguments)
    assert (again["trained"], again["rows"]) == (1, result["rows"])
    with pytest.raises(vqa.VqaError, match="another epochs"):
        vqa.ablate(store, "cocoqa", set=TINY_MODEL, epochs=2)
