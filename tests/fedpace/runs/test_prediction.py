"""Predictions from raw samples, against the run's own score and against plain Keras."""

import shutil

import numpy as np
import pandas as pd
import pytest

import fedpace
from fedpace.runs.prediction import write_predictions
from tests.data_prep.files import encoded, write
from tests.support import toy
from tests.support.helpers import ROOT, command, real_data, record, table


def trained(train, data, **keys):
    settings = {"data.path": str(data.path), "model.name": "softmax", "rounds": 3}
    return fedpace.load(train(settings | keys))


def test_a_tables_test_rows_give_the_reported_error(train, tmp_path):
    rng = np.random.default_rng(0)
    houses = pd.DataFrame({"area": rng.uniform(30, 200, 60), "town": rng.choice(["a", "b"], 60)})
    houses["price"] = 3000 * houses["area"] + 50_000 * (houses["town"] == "a")
    houses.loc[::7, "area"] = None
    (tmp_path / "in").mkdir()
    houses[:40].to_csv(tmp_path / "in/train.csv", index=False)
    houses[40:].to_csv(tmp_path / "in/test.csv", index=False)
    options = {"label_column": "price", "task": "regression", "scale": "standard", "users": 3}
    run = trained(train, fedpace.prepare(tmp_path / "in", tmp_path / "data", **options))
    shutil.rmtree(tmp_path / "data")
    command("predict", run.path, tmp_path / "in/test.csv", "-o", tmp_path / "out.csv")
    values = np.array([float(row["prediction"]) for row in table(tmp_path, "out")])
    assert run.metric == "rmse"
    assert np.sqrt(np.mean((values - houses["price"][40:]) ** 2)) == pytest.approx(run.score, 1e-5)
    unlabelled = houses[40:][["town", "area"]]
    assert run.predict(unlabelled)["prediction"] == pytest.approx(values)
    assert run.predict(unlabelled[:1])["prediction"] == pytest.approx(values[:1])
    for source, cause in (("town\na\n", "lacks columns"), ("area,town\nbig,a\n", "not a number")):
        arguments = run.path, write(tmp_path / "bad.csv", source), "-o", tmp_path / "none.csv"
        assert cause in command("predict", *arguments, code=2).stderr
    assert not list(tmp_path.glob("*none.csv"))


def test_light_images_as_arrays_and_as_files(train, tmp_path):
    y, x = np.arange(60) % 3, np.full((60, 8, 8), 255, np.uint8)
    x[np.arange(60), 2 * y, :6] = np.random.default_rng(0).integers(80, size=(60, 6))
    names = np.array(["=top", "middle", "-1"])[y]
    run = trained(train, fedpace.prepare((x, names), tmp_path / "data", users=2), rounds=20)
    assert run.accuracy == 1
    assert run.predict(x)["prediction"] == run.predict(x / 255)["prediction"] == names.tolist()
    for number in range(3):
        write(tmp_path / f"new/{number}.png", encoded(x[number]))
    command("predict", run.path, tmp_path / "new", "-o", tmp_path / "out.csv")
    rows = [(row["file"], row["prediction"]) for row in table(tmp_path, "out")]
    assert rows == [("0.png", "'=top"), ("1.png", "middle"), ("2.png", "-1")]
    assert run.predict(tmp_path / "new/1.png")["prediction"] == ["middle"]
    assert "inverted" in (run.path / "schema.json").read_text()
    with pytest.raises(fedpace.InputError, match="does not fit"):
        run.predict(x[:, :4])


def test_femnists_own_pixels_give_the_reported_accuracy(train, tmp_path):
    source = real_data("leaf-femnist")
    run = trained(train, data := fedpace.prepare(source, tmp_path / "data"))
    tested = run.predict(data)
    assert np.mean(np.array(tested["prediction"]) == tested["label"]) == run.accuracy > 0.05
    raw = run.predict(source / "test")
    assert sorted(raw.rows, key=lambda row: row["user"]) == [
        pytest.approx({key: row[key] for key in raw.columns}, abs=1e-6) for row in tested
    ]


def test_a_model_with_a_custom_layer(train, toy_data):
    run = fedpace.load(train(toy.settings(toy_data, model__name=toy.model("tripwire"))))
    tested = run.predict(toy_data)
    assert np.mean(np.array(tested["prediction"]) == tested["label"]) == run.accuracy


def test_runs_of_every_released_format_predict(tmp_path):
    first, second = (ROOT / f"tests/fixtures/format-{number}" for number in (1, 2))
    old = shutil.copytree(first / "fedprox/complete", tmp_path / "old")
    said = command("predict", old, first / "data", "-o", tmp_path / "out.csv", code=2).stderr
    assert "its dataset is not here" in said
    command("replay", old, "train.lr=0.1000001", "--data", first / "data", "-o", tmp_path / "new")
    tested = fedpace.load(tmp_path / "new").predict(first / "data")
    assert np.mean(np.array(tested["prediction"]) == tested["label"]) == fedpace.load(old).accuracy
    run = fedpace.load(second / "run")
    tested = run.predict(second / "data")
    errors = np.array(tested["prediction"]) - tested["label"]
    assert np.sqrt(np.mean(errors**2)) == pytest.approx(run.score, rel=1e-4)


def test_a_table_with_no_header_is_the_same_as_a_file_and_as_a_frame(train, tmp_path):
    rows = [f"{100 + 3 * n},{n % 5 / 5},{n % 3 / 3},{n % 2}" for n in range(20)]
    file = write(tmp_path / "a.data", "\n".join(rows))
    frame = pd.read_csv(file, header=None)
    data = fedpace.prepare(file, tmp_path / "data", label_column=4, skip_columns=1)
    framed = fedpace.prepare(frame, tmp_path / "framed", label_column=3, skip_columns=0)
    assert (data.path / "schema.json").read_text() == (framed.path / "schema.json").read_text()
    run = trained(train, data)
    frame.to_csv(tmp_path / "numbered.csv")
    frame[[1, 2]].to_csv(tmp_path / "bare.csv", index=False, header=False)
    expected = run.predict(frame[[1, 2]].to_numpy())["probability_0"]
    files = file, tmp_path / "numbered.csv", tmp_path / "bare.csv"
    for source in (*files, frame, frame.drop(columns=0), frame[[1, 2]]):
        assert run.predict(source)["probability_0"] == expected
    with pytest.raises(fedpace.InputError, match="'<1' is not a number"):
        run.predict(write(tmp_path / "odd.csv", "7,<1,0.5\n8,1,0.5\n"))


def test_every_row_gets_its_prediction_however_it_is_given(train, tmp_path):
    given = {"dose": [n / 10 for n in range(20)], "label": [0] * 10 + [1] * 10}
    run = trained(train, fedpace.prepare(given, tmp_path / "data"))
    expected = run.predict({"dose": [1.5, None, 2.5]})["probability_1"]
    assert len(set(expected)) == 3
    for text in (
        'dose\n1.5\n""\n2.5\n\n',
        "dose\n1,5\n\n2,5\n",
        "dose,label\n1.5,0\n,\n2.5,0\n,\n",
    ):
        assert run.predict(write(tmp_path / "new.csv", text))["probability_1"] == expected
    assert run.predict([{"dose": 1.5}, {}, {"dose": 2.5}])["probability_1"] == expected
    for one in ({"dose": 1.5}, pd.Series({"dose": 1.5})):
        assert run.predict(one)["probability_1"] == pytest.approx(expected[:1])


def test_predictions_carry_the_ids(train, tmp_path):
    ids = [f"00{n}" for n in range(40)]
    known = pd.DataFrame({"customer_id": ids, "dose": np.arange(40) % 7 / 2, "label": [0, 1] * 20})
    known.to_csv(tmp_path / "known.csv", index=False)
    run = trained(train, data := fedpace.prepare(tmp_path / "known.csv", tmp_path / "data"))
    new = write(tmp_path / "new.csv", "dose,customer_id,prediction\n1,007,=a\n2,,b\n")
    command("predict", run.path, new, "-o", tmp_path / "out.csv")
    copied = [list(row.items())[:2] for row in table(tmp_path, "out")]
    assert copied == [
        [("customer_id", "007"), ("source_prediction", "'=a")],
        [("customer_id", ""), ("source_prediction", "b")],
    ]
    tested, everyone = run.predict(data), run.predict(known)
    assert tested["customer_id"] == [ids[row - 1] for row in tested["row"]]
    expected = [everyone["probability_1"][row - 1] for row in tested["row"]]
    assert tested["probability_1"] == pytest.approx(expected, abs=1e-6)


def test_of_two_commands_with_one_output_the_later_is_refused(tmp_path):
    def slow():
        write_predictions(iter([{"prediction": "first"}]), tmp_path / "out.csv")
        yield {"prediction": "second"}

    with pytest.raises(fedpace.InputError, match="already exists"):
        write_predictions(slow(), tmp_path / "out.csv")
    assert table(tmp_path, "out") == [{"prediction": "first"}]


def test_four_hospitals_files_with_no_flag_but_the_labels(tmp_path):
    source, data, run = tmp_path / "in", tmp_path / "data", tmp_path / "run"
    for file in real_data("heart-disease").glob("processed.*.data"):
        write(source / file.name, file.read_bytes())
    said = command("prepare", source, "--label-column", 14, "-o", data).stderr
    said += command("run", f"data.path={data}", "-o", run).stderr
    command("predict", run, source / "processed.va.data", "-o", tmp_path / "out.csv")
    facts = record(run)["dataset"]
    # The sizes are those of the data's own description.
    assert (facts["users"], facts["train_samples"] + facts["test_samples"]) == (4, 920)
    assert len(table(tmp_path, "out")) == 200 and "warning" not in said
    assert fedpace.load(run).accuracy > 411 / 920 + 0.05
