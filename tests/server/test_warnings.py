from fedpace.common.console import WarningLog


def test_many_warnings_of_one_kind_crowd_out_no_other(capsys):
    notes = WarningLog()
    notes.add(*(f"A reply was refused: reason {number}" for number in range(500)))
    notes.add("The run may have diverged.")
    assert len(notes.texts) == 102 and notes.texts[-1] == "The run may have diverged."
    assert "more of these" in capsys.readouterr().err
