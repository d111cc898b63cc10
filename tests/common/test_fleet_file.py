import pytest

from fedpace.common.config.settings import to_config
from fedpace.common.errors import InputError


def read(tmp_path, text):
    (tmp_path / "f.csv").write_text(text, encoding="utf-8", newline="")
    return to_config({"fleet.file": str(tmp_path / "f.csv")}).fleet.devices


@pytest.mark.parametrize(
    "text",
    [
        "name,step_rate,dropout,classes\nold,2.5,0.1,0-2\n",
        "\ufeffName;Step rate;Dropout;Classes;\r\n\r\nold;2,5;10%;0 1 2;\r\n;;;;\r\n",
        'Our devices\nclasses\tname\tstep_rate\tdropout\n"0, 1, 2"\t old \t2.5\t0.1',
    ],
)
def test_a_fleet_file_as_people_save_it(tmp_path, text):
    (device,) = read(tmp_path, text)
    expected = {"name": "old", "step_rate": 2.5, "dropout": 0.1, "classes": [0, 1, 2]}
    assert device.model_dump(exclude_defaults=True) == expected


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no header"),
        ("step_rate\n", "no devices"),
        ("step_rate,latancy\n1,1\n", "latency"),
        ("step_rate,name\n1,a\nfast,b\n", "line 3: step_rate 'fast' is not a number"),
        ("step_rate,name\n,a\n", "line 2: step_rate is empty"),
        ("step_rate,dropout\n1,5\n", "line 2: dropout '5'"),
        ("step_rate,dropout\n1,0,5\n", "3 cells"),
        ("name,step_rate\na,1\nb,2\nTotal,3\n", "line 4 looks like a total"),
    ],
)
def test_a_malformed_fleet_file(tmp_path, text, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path, text)
