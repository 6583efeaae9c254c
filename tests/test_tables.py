"""A call's results as a data frame and as a `Dataset`."""

import pickle
from unittest import mock

import datasets
import numpy as np
import pandas as pd
import pytest
from mpi_jobs import LocalRanks

from specfed_mpi import Ensemble

TURNS = [{"role": "user", "content": "the fox"}]


@pytest.fixture(scope="module")
def ensemble(zoo):
    with mock.patch("specfed_mpi.api.start_ranks", LocalRanks):
        ensemble = Ensemble(workers=zoo.workers, max_new_tokens=4)
    with ensemble:
        ensemble.generate(["a", "b"])  # Later calls' indices do not start at 0.
        yield ensemble


def test_a_frame_keeps_its_index_and_types_and_loses_no_column(ensemble):
    columns = {"text": list("abcd"), "input_text": 1, "id": [7, 8, 9, 10]}
    columns |= {"when": pd.Timestamp("2020-01-02"), "kind": pd.Categorical(list("xyxy"))}
    frame = pd.DataFrame(columns, index=[5, 5, 3, 0])
    results, before = ensemble.generate(frame, samples=2, shuffle=1, limit=3), frame.copy()
    frame["text"] = "changed after the call"
    table, data = results.to_pandas(), results.to_dataset()
    wanted = before.iloc[[sample.id - 7 for sample in results]]
    assert list(table.columns[:4]) == ["input_input_text", "input_text", "when", "kind"]
    pd.testing.assert_frame_equal(table[["id", "when", "kind"]], wanted[["id", "when", "kind"]])
    assert list(table["input_input_text"]) == list(table["prompt"]) == list(wanted["text"])
    assert list(table["text"]) == list(data["text"]) == [sample.text for sample in results]
    assert data.column_names == list(table.columns) and "error" not in table
    assert list(data["when"]) == list(wanted["when"])
    assert pickle.loads(pickle.dumps(results)).to_pandas().equals(table)


def test_a_dataset_keeps_its_features_beside_a_teachers_arrays(ensemble):
    rows = datasets.Dataset.from_dict({"prompt": list("abc"), "text": ["the fox", "", "x"]})
    rows = rows.add_column("label", [1, 0, 1]).cast_column(
        "label", datasets.ClassLabel(names=["n", "y"])
    )
    with pytest.warns(UserWarning, match="1 of 3"):
        scores = ensemble.score(rows, reference_field="text", teacher_top_k=3, score_temperature=2)
    data = scores.to_dataset()
    assert data.features["label"] == rows.features["label"] and list(data["label"]) == [1, 0, 1]
    assert data[1]["top_ids"] is None and data[1]["error"] and "input_text" not in data.features
    for name, array in scores[0].teacher.items():
        assert np.array_equal(data.with_format("numpy")[0][name], array)
        assert np.array_equal(scores.to_pandas()[name][0], array)
    assert scores[0].teacher["top_ids"].shape == (len(scores[0].teacher["input_ids"]), 3)


def test_rows_of_any_shape(ensemble):
    results = ensemble.generate(
        ["a", TURNS, {"prompt": "b", "tag": 1}, {"prompt": "c", "tag": "x"}]
    )
    assert list(results.to_pandas()["prompt"]) == ["a", TURNS, "b", "c"]
    assert list(results.to_dataset()["tag"]) == [None, None, "1", '"x"']
    assert "role" not in ensemble.generate(TURNS).to_pandas()
    assert list(ensemble.score(("a", "b")).to_dataset()["text"]) == ["b"]
    assert len(ensemble.generate([]).to_pandas()) == len(ensemble.generate([]).to_dataset()) == 0
