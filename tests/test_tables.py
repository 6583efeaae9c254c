"""A call's results as pydantic's instances, as a data frame and as a `Dataset`."""

import json
import pickle
from decimal import Decimal
from typing import Literal
from unittest import mock
from uuid import uuid4

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from mpi_jobs import LocalRanks
from pydantic import BaseModel, Field, field_validator

from specfed_mpi import Ensemble
from specfed_mpi.library.calls import result_of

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


def test_a_series_keeps_its_index_and_an_arrow_table_its_values(ensemble):
    table = ensemble.generate(pd.Series(["a", "b"], [7, 3], name="text")).to_pandas()
    assert table["input_text"].to_dict() == table["prompt"].to_dict() == {7: "a", 3: "b"}
    columns = {"item": ["a", "b"], "price": [Decimal("1.50")] * 2, "id": [2**60 + 1, None]}
    results = ensemble.generate(pa.table(columns), template="{item} at {price}")
    assert (results[0].prompt, results[0].id) == ("a at 1.50", 2**60 + 1)
    assert results.to_dataset().select_columns(list(columns)).to_dict() == columns
    assert results.to_pandas()["id"][0] == 2**60 + 1
    key = uuid4()
    assert ensemble.generate([{"prompt": "a", "key": key}]).to_dataset()[0]["key"] == str(key)


def test_rows_of_any_shape(ensemble):
    results = ensemble.generate(
        ["a", TURNS, {"prompt": "b", "tag": 1}, {"prompt": "c", "tag": "x"}]
    )
    assert list(results.to_pandas()["prompt"]) == ["a", TURNS, "b", "c"]
    assert list(results.to_dataset()["tag"]) == [None, None, "1", '"x"']
    assert "role" not in ensemble.generate(TURNS).to_pandas()
    assert list(ensemble.score(("a", "b")).to_dataset()["text"]) == ["b"]
    assert len(ensemble.generate([]).to_pandas()) == len(ensemble.generate([]).to_dataset()) == 0


def test_a_files_columns_are_read_unless_it_has_changed(ensemble, tmp_path):
    (path := tmp_path / "p.jsonl").write_text(
        '{"prompt": "a", "x": 0.5}\n\n{"prompt": "b", "x": 2}'
    )
    results = ensemble.generate(path)
    assert results.to_pandas()[["x", "prompt"]].values.tolist() == [[0.5, "a"], [2, "b"]]
    path.write_text('{"prompt": "c"}')
    with pytest.raises(ValueError, match="has changed"):
        results.to_dataset()


class Paw(BaseModel):
    toes: int = Field(ge=1, le=5)


class Animal(BaseModel):
    kind: Literal["fox", "dog"]
    paw: Paw


class Refusing(Paw):
    @field_validator("toes")
    @classmethod
    def _refuse(cls, toes):
        raise ValueError("no number will do")


def test_a_pydantic_model_gives_instances_where_its_schema_applied(ensemble):
    rows = ["a", {"prompt": "b", "json_schema": Paw}, {"prompt": "c", "regex": "[0-9]"}]
    rows += [{"prompt": "d", "json_schema": {"const": 7}}, {"prompt": "e", "max_tokens": 3}]
    results = ensemble.generate(rows, json_schema=Animal, max_new_tokens=80, seed=0)
    first, second, *others = (sample.parsed for sample in results)
    assert (type(first), type(second), others) == (Animal, Paw, [None, 7, None])
    assert json.loads(results[0].text) == first.model_dump() == results.to_pandas()["parsed"][0]
    again = ensemble.generate("a", response_format=Animal, max_new_tokens=80, seed=0)
    assert again[0].parsed == first and again.to_dataset()[0]["parsed"] == first.model_dump()
    streamed = result_of(ensemble.stream("a", json_schema=Animal, max_new_tokens=80, seed=0))
    assert streamed.parsed == first
    with pytest.warns(UserWarning, match="no number will do"):
        (sample,) = ensemble.generate("a", json_schema=Refusing, max_new_tokens=80)
    assert sample.parsed is None and json.loads(sample.text).keys() == {"toes"}
