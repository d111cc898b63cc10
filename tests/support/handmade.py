"""Run and study folders written from bare numbers, with nothing but csv and json."""

import csv
import json


def write_csv(path, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, dict.fromkeys(key for row in rows for key in row))
        writer.writeheader()
        writer.writerows(rows)


def write_run(folder, test, validation=None, *, columns=None, trips=None, users=None, **record):
    """Write a round for each `test` accuracy. `trips` gives users' (status, steps) by round."""
    folder.mkdir(parents=True)
    columns = {"test_accuracy": test, "validation_accuracy": validation or test} | (columns or {})
    rounds = [
        {"round": index + 1, "seconds": 9, "bytes_up": 100, "bytes_down": 300, "model_sha256": "0"}
        | {name: values[index] for name, values in columns.items()}
        for index in range(len(test))
    ]
    trips = trips or {"ann": [("complete", 10)] * len(test)}
    ledger = [
        {"round": index + 1, "user": user, "node": "n", "steps_planned": 10}
        | {"status": results[index][0], "steps_done": results[index][1]}
        for index in range(len(test))
        for user, results in trips.items()
        if results[index]
    ]
    sizes = {"node": "n", "train_samples": 50, "test_samples": 10}
    users = users or {user: {} for user in trips}
    write_csv(folder / "rounds.csv", rounds)
    write_csv(folder / "ledger.csv", ledger)
    write_csv(
        folder / "users.csv", [{"user": user} | sizes | cells for user, cells in users.items()]
    )
    fields = {"format": 1, "status": "complete", "config": {}, "rounds_done": len(test)}
    (folder / "run.json").write_text(json.dumps(fields | record))
    return folder


class HandmadeStudy:
    """A study folder whose first arm is the baseline."""

    def __init__(self, folder, *, last=1, target=None, title="By hand"):
        self.folder, self.target, self.runs = folder, target, []
        self.fields = {"format": 1, "title": title, "last": last}
        folder.mkdir(exist_ok=True)

    def add(self, arm, seed, test=None, *, entry=None, **run):
        """Add a run to the study. Without `test`, the run has no folder."""
        name = f"run-{len(self.runs)}"
        listed = {"folder": name, "arm": arm, "seed": seed, "target": self.target}
        self.runs.append(listed | (entry or {}))
        if test:
            write_run(self.folder / name, test, **run)
        fields = self.fields | {"baseline": self.runs[0]["arm"], "runs": self.runs}
        (self.folder / "study.json").write_text(json.dumps(fields))
        return self.folder / name

    def add_arm(self, arm, finals, **run):
        """Add a one-round run at each seed."""
        for seed, accuracy in enumerate(finals):
            self.add(arm, seed, [accuracy], **run)
