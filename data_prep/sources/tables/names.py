"""What a column's name says of its role."""

import re
from enum import Enum, auto


class Hint(Enum):
    NONE = auto()
    ID = auto()
    """It identifies the row itself: `id`, `record_id`, `Unnamed: 0`."""
    SUBJECT_ID = auto()
    SUBJECT = auto()
    """`patient` or `device`, which might also hold a kind and not an individual."""
    ITEM_ID = auto()
    OTHER_ID = auto()
    """Of something unknown: `store_id`, `admission_type_id`."""
    NUMBERING = auto()
    """An id only if no two are equal: `no`, `serial`, `invoice number`."""
    PERSON = auto()
    TIME = auto()
    """An amount or a moment: `time`, `day`, `year`."""
    DATE = auto()
    BIRTH = auto()
    MEASURE = auto()
    SAMPLE_WEIGHT = auto()
    WEIGHT = auto()
    SPLIT = auto()
    IS_TRAIN = auto()
    IS_TEST = auto()
    FOLD = auto()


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
# The first that matches decides. Each is matched against the name's words, joined by spaces.
_RULES = {
    Hint.SAMPLE_WEIGHT: r"(sample|sampling|instance|row|class|survey|case|obs|observation|example)"
    r" ?(weights?|wt|wgt)",
    Hint.WEIGHT: r"weights?|w|wt",
    Hint.IS_TRAIN: r"(is|in) ?train(ing)?( set)?|train(ing)? (set|flag)|train",
    Hint.IS_TEST: r"(is|in) ?(test(ing)?|hold ?out)( set)?|test(ing)? (set|flag)|hold ?out",
    Hint.SPLIT: r"((data(set)?|train test) ?)?split",
    Hint.FOLD: r"(k|cv) ?fold( id)?|fold( id)?",
    Hint.SUBJECT_ID: rf"(.+ )?({_SUBJECT}) ?({_ID}|{_NUMBER}|name)|({_ID}) ({_SUBJECT})|mrn|ssn",
    Hint.SUBJECT: _SUBJECT,
    Hint.ITEM_ID: rf"(.+ )?({_ITEM}) ?(id|idx|index)( \d+)?|id ({_ITEM})|(token|tok|input ids) \d+",
    Hint.ID: rf"({_ID})( ({_NUMBER}))?|(.+ )?({_ROW}) ?({_ID})|unnamed 0|row ?names?",
    Hint.OTHER_ID: rf".+ ({_ID})|({_ID}) .+",
    Hint.NUMBERING: rf"(.+ )?({_NUMBER}|serial|index)|{_ROW}",
    Hint.PERSON: r"(.+ )?(name|surname|email|mail|address|phone|url|path|file ?name)",
    Hint.BIRTH: r".*\b(birth\w*|born|dob)\b.*",
    Hint.DATE: r"(.+ )?(date|datetime|time ?stamp|datum|fecha)|date .+|ts|unix ?time|\w+ed at",
    Hint.TIME: r"time|time ?step|t|step|day|week|month|quarter|year|hour|period|frame|cycle",
    Hint.MEASURE: rf".*\b({_MEASURE})\b.*",
}
_PATTERNS = {hint: re.compile(rule) for hint, rule in _RULES.items()}
LONGEST_NAME = 100


def hint_of(name: str) -> Hint:
    words = " ".join(_WORD.findall(name[:LONGEST_NAME])).lower()
    return next((hint for hint, rule in _PATTERNS.items() if rule.fullmatch(words)), Hint.NONE)
