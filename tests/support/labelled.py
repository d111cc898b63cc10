"""Small sources with text, several labels or masks."""

import numpy as np

FILLER = [
    "the",
    "this",
    "parcel",
    "lamp",
    "kettle",
    "came",
    "today",
    "was",
    "quite",
    "very",
    "box",
    "again",
]
TELLING = ["broken", "poor", "late"], ["good", "sturdy", "lovely"]


def reviews(rows=120, users=3):
    """Return columns in which one word of the text gives the label."""
    rng = np.random.default_rng(0)
    labels = rng.integers(2, size=rows)
    words = ([*rng.choice(FILLER, 5), rng.choice(TELLING[y])] for y in labels)
    return {
        "user": [f"u{row % users}" for row in range(rows)],
        "text": [" ".join(rng.permutation(each)) for each in words],
        "label": [("bad", "good")[y] for y in labels],
    }


def outcomes(rows=120, users=3, missing=0.2):
    """Return columns with two features, two yes/no labels and two numbers, some missing."""
    rng = np.random.default_rng(1)
    a, b = rng.normal(size=(2, rows)).round(3)
    labels = {"fever": a > 0, "cough": a + b > 1, "stay": 5 + a, "cost": 9000 - 800 * b}
    found = {"user": [f"u{row % users}" for row in range(rows)], "a": a, "b": b}
    for name, values in labels.items():
        is_missing = (rng.random(rows) < missing) & (name in ("cough", "cost"))
        found[name] = np.where(is_missing, np.nan, values)
    return found


def squares(count=24, side=10):
    """Return grey images of a bright square, and their masks."""
    rng, masks = np.random.default_rng(2), np.zeros((count, side, side + 1), np.uint8)
    for mask, (top, left) in zip(masks, rng.integers(side - 4, size=(count, 2)), strict=True):
        mask[top : top + 4, left : left + 4] = 1
    return (masks * 120 + rng.integers(100, size=masks.shape)).astype(np.uint8), masks


def wards(rows=120, users=3, missing=0.2):
    """Return columns with two features, a class, a number and a yes or no, some missing."""
    found = outcomes(rows, users, missing)
    ward = np.array(["east", "north", "west"])[np.digitize(found["b"], [-0.5, 0.5])]
    ward = np.where(np.isnan(found.pop("cough")), "", ward)
    del found["cost"]
    return found | {"ward": ward}


WARDS = {"label_column": ["ward", "stay", "fever"], "task": "multitask"}
