"""Heuristics on a column's name and values, from which its role is detected."""

import re
from enum import Enum

import numpy as np

from fedpace.data_prep.source import Array

# In this many rows or fewer, values are all different or in order by chance.
FEW_ROWS = 10
# Record numbers lie about this close together, though some records are gone.
MAX_ID_STEP = 3
FEWEST_SUBJECTS = 12
_QUANTITY = re.compile(r"[-+<>~]?[$€£¥]?\s*\d[\d.,:/ -]*\s*[^\d\s]{0,6}")
_HASH = re.compile(r"[\da-f-]{8,}", re.IGNORECASE)
_LONG_NUMBER = re.compile(r"\d[\d-]{8,}")


_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+|#|[^\W\d_]+")
_ID = "id|uuid|guid|uid|identifier"
_NUMBER = "no|nr|num|number|nbr|nummer|#|code|key|ref|reference|idx"
_SUBJECT = (
    "patient|pat|subject|subj|participant|person|individual|respondent|customer|cust|client|member"
    "|student|pupil|employee|account|household|family|user|speaker|writer|author|worker|driver"
    "|player|child|donor|animal|session|device|machine|vehicle"
)
_ROW = "record|row|sample|case|obs|observation|entry|instance|example|transaction|order|visit"
_ITEM = "item|product|movie|film|book|song|track|article|ad|video|game|token|tok|word"
_MEASURE = (
    "age|income|salary|wage|price|cost|amount|balance|value|score|count|total|size|height|length"
    "|area|population|revenue|sales|dose|distance|duration|temperature|speed|rate"
)
LONGEST_NAME = 100


class NameHint(Enum):
    """The role that a column's name suggests.

    Each value is a pattern for the name's words, joined by spaces. The first that matches decides.
    """

    SAMPLE_WEIGHT = (
        r"(sample|sampling|instance|row|class|survey|case|obs|observation|example)"
        r" ?(weights?|wt|wgt)"
    )
    WEIGHT = r"weights?|w|wt"
    IS_TRAIN = r"(is|in) ?train(ing)?( set)?|train(ing)? (set|flag)|train"
    IS_TEST = r"(is|in) ?(test(ing)?|hold ?out)( set)?|test(ing)? (set|flag)|hold ?out"
    SPLIT = r"((data(set)?|train test) ?)?split"
    FOLD = r"(k|cv) ?fold( id)?|fold( id)?"
    SUBJECT_ID = rf"(.+ )?({_SUBJECT}) ?({_ID}|{_NUMBER}|name)|({_ID}) ({_SUBJECT})|mrn|ssn"
    SUBJECT = _SUBJECT
    """A name such as `patient` or `device`, which may hold a category and not an individual."""
    ITEM_ID = rf"(.+ )?({_ITEM}) ?(id|idx|index)( \d+)?|id ({_ITEM})|(token|tok|input ids) \d+"
    ID = rf"({_ID})( ({_NUMBER}))?|(.+ )?({_ROW}) ?({_ID})|unnamed 0|row ?names?"
    """An id of the row itself: `id`, `record_id`, `Unnamed: 0`."""
    OTHER_ID = rf".+ ({_ID})|({_ID}) .+"
    """An id of something unknown: `store_id`, `admission_type_id`."""
    NUMBERING = rf"(.+ )?({_NUMBER}|serial|index)|{_ROW}"
    """An id only if no two values are equal: `no`, `serial`, `invoice number`."""
    PERSON = r"(.+ )?(name|surname|email|mail|address|phone|url|path|file ?name)"
    BIRTH = r".*\b(birth\w*|born|dob)\b.*"
    DATE = r"(.+ )?(date|datetime|time ?stamp|datum|fecha)|date .+|ts|unix ?time|\w+ed at"
    TIME = r"time|time ?step|t|step|day|week|month|quarter|year|hour|period|frame|cycle"
    """A duration or a point in time."""
    MEASURE = rf".*\b({_MEASURE})\b.*"
    NONE = r".*"


def name_hint(name: str) -> NameHint:
    """Return the role that a column's name suggests."""
    words = " ".join(_WORD.findall(name[:LONGEST_NAME])).lower()
    return next(hint for hint in NameHint if re.fullmatch(hint.value, words))


def is_whole(values: Array) -> bool:
    """Return whether there are values, and all that are not missing are whole numbers."""
    known = values[~np.isnan(values)]
    return bool(len(known) and (known == np.rint(known)).all())


def in_order(values: Array, owners: Array | None = None) -> bool:
    """Return whether the values never fall, or never rise, within each owner's rows."""
    steps = steps_within(values, owners)
    return bool(
        len(steps) >= FEW_ROWS and steps.any() and ((steps >= 0).all() or (steps <= 0).all())
    )


def steps_within(values: Array, owners: Array | None) -> Array:
    """Return the differences between the consecutive values of each owner."""
    if owners is None:
        return np.diff(values)
    order = np.argsort(owners, kind="stable")
    return np.asarray(np.diff(values[order])[np.diff(owners[order]) == 0])


def counts_rows(values: Array) -> bool:
    """Return whether whole numbers that hardly repeat are row numbers.

    They are if they lie closer together than a measurement could without repeating, or are close
    and in order.
    """
    if len(values) <= FEW_ROWS or (gap := np.median(np.diff(np.unique(values)))) > MAX_ID_STEP:
        return False
    return bool(in_order(values) or len(values) >= 35 * gap)


def rises_evenly(values: Array) -> bool:
    """Return whether values rise linearly, as record numbers do. Sorted measurements have tails."""
    return in_order(values) and abs(np.corrcoef(values, np.arange(len(values)))[0, 1]) > 0.995


def restarts(values: Array, owners: Array) -> bool:
    """Return whether the values are a counter that restarts for each owner."""
    _, firsts, sizes = np.unique(owners, return_index=True, return_counts=True)
    steps = steps_within(values, owners)
    is_counter = (values[firsts] <= 1).all() and (steps > 0).all() and sizes.max() > FEW_ROWS
    return bool(is_counter and np.median(steps) <= MAX_ID_STEP)


def determines_label(values: Array, labels: Array) -> bool:
    """Return whether rows with the same value share their label, as a patient's rows do.

    Agreement by chance, or by a rule such as a threshold, does not count. `labels` are ranks.
    """
    levels, rows, sizes = np.unique(values, return_inverse=True, return_counts=True)
    if not FEWEST_SUBJECTS <= len(levels) <= len(values) / 2:
        return False
    if len(np.unique(labels)) > len(levels):
        return _determines_target(rows, sizes, labels)
    label_of = np.zeros(len(levels), labels.dtype)
    label_of[rows] = labels
    mixed = np.count_nonzero(np.bincount(rows, labels != label_of[rows]))
    agreeing = np.square(np.bincount(labels) / len(labels)).sum()
    by_chance = (1 - agreeing) * np.count_nonzero(sizes > 1)
    if by_chance < FEWEST_SUBJECTS / 2 or mixed > by_chance / 20:
        return False
    turns = np.sign(np.diff(label_of))
    is_erratic = np.count_nonzero(np.diff(turns[turns != 0])) >= by_chance / 4
    return bool(is_erratic or np.count_nonzero(np.diff(rows)) < len(levels))


def _determines_target(rows: Array, sizes: Array, ranks: Array) -> bool:
    """Return whether each value has nearly one target, unrelated to that of the next value."""
    means = np.bincount(rows, ranks) / sizes
    within = np.square(ranks - means[rows]).sum() / (len(ranks) - len(sizes))
    between_neighbours = np.square(np.diff(means)).mean() / 2
    return bool(within < 0.15 * ranks.var() and between_neighbours > 0.6 * ranks.var())


def are_serials(texts: list[str]) -> bool:
    """Return whether texts are serial ids, such as `P0012` or UUIDs, and not category codes."""
    stems = {re.sub(r"\d+", "0", text) for text in texts}
    return (len(stems) == 1 and "0" in stems.pop()) or _most(
        [bool(_HASH.fullmatch(t)) for t in texts]
    )


def are_quantities(texts: list[str]) -> bool:
    """Return whether most texts are numbers with a unit or a currency."""
    return _most([bool(_QUANTITY.fullmatch(t)) and not _LONG_NUMBER.fullmatch(t) for t in texts])


def are_sentences(texts: list[str]) -> bool:
    """Return whether the texts are free text of several words."""
    return bool(np.median([len(text.split()) for text in texts]) >= 3)


def _most(truths: list[bool]) -> bool:
    return sum(truths) >= 0.9 * len(truths)
