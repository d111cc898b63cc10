"""Giving each of a table's columns its role: by a flag, by the schema of --like, or by a guess."""

import shlex
from contextlib import suppress

from fedpace.common.console import note
from fedpace.common.data.schema import Roles, Schema
from fedpace.common.errors import InputError
from fedpace.data_prep.options import NO_COLUMN, PrepareOptions
from fedpace.data_prep.source import Array
from fedpace.data_prep.sources.tables import evidence, features, hidden_ids
from fedpace.data_prep.sources.tables.columns import CellError
from fedpace.data_prep.sources.tables.features import Feature
from fedpace.data_prep.sources.tables.guessing import Doubt, Guesser, Role
from fedpace.data_prep.sources.tables.joined import Table
from fedpace.data_prep.sources.tables.names import Hint, hint_of
from fedpace.data_prep.sources.tables.sheet import SHOWN, keys_of, shown
from fedpace.data_prep.sources.tables.special_columns import holds_dates, read_times
from fedpace.data_prep.tokens import HIGHEST_ID, are_ids

_SINGLE = {Role.SPLIT: "the split", Role.TIME: "the time", Role.WEIGHT: "the weight"}
_SET_ASIDE = {Role.ID, Role.SKIPPED}


class ColumnRoles:
    """The roles of every column but the label and the user, with the features read."""

    def __init__(
        self, table: Table, labels: Array, options: PrepareOptions, has_images: bool = False
    ) -> None:
        """Takes each row's label as its rank."""
        self._table, self._labels, self._options = table, labels, options
        self._faults: dict[str, CellError] = {}
        self._doubts: dict[str, Doubt] = {}
        self._flagged = _from_flags(table, options)
        self.features: dict[str, Feature] = {}
        self._roles = {
            key: {role for role, keys in self._flagged.items() if key in keys}
            for key in table.columns
        }
        if (like := options.like_schema) and (like.columns or has_images):
            self._follow(like)
        else:
            self._infer()
        self._choose_among_guesses()
        self._refuse_what_is_amiss()

    def keys(self, role: Role) -> list[str]:
        return [key for key, roles in self._roles.items() if role in roles]

    def titles(self, role: Role) -> list[str]:
        return self._titles(self.keys(role))

    def guessed(self, role: Role) -> list[str]:
        """The titles of the columns that have the role without a flag."""
        return self._titles([k for k in self.keys(role) if k not in self._flagged.get(role, ())])

    def holds_dates(self, title: str) -> bool:
        return any(c.title == title and holds_dates(c) for c in self._table.columns.values())

    def identifying(self) -> list[str]:
        """The keys of the columns that are kept beside the samples, for predictions to show."""
        telling = {Role.ID, Role.GROUP, Role.TIME}
        return [k for k, r in self._roles.items() if r & telling and Role.SKIPPED not in r]

    def for_schema(self) -> Roles:
        split, time, weight = (next(iter(self.titles(role)), None) for role in _SINGLE)
        ids, groups = tuple(self.titles(Role.ID)), tuple(self.titles(Role.GROUP))
        return Roles(ids=ids, groups=groups, split=split, time=time, weight=weight)

    def _titles(self, keys: list[str]) -> list[str]:
        return [self._table.columns[key].title for key in keys]

    def _follow(self, like: Schema) -> None:
        columns, skipped = self._table.columns, self.keys(Role.SKIPPED)
        wanted = dict(zip(keys_of(c.name for c in like.columns), like.columns, strict=True))
        for sheet in self._table.sheets:
            if lacking := [
                c.name for k, c in wanted.items() if k not in sheet.columns or k in skipped
            ]:
                raise InputError(
                    f"{sheet.name} lacks columns that the schema has: {shown(lacking)}. "
                    "An empty column will do for what was not measured."
                )
        for key, column in wanted.items():
            self._roles[key].add(Role.FEATURE)
            try:
                found = features.encode(column, columns[key].cells(column.categories))
                # Each site may have a code of its own, which the schema need not know.
                is_open = like.scaling and not like.id_ranges
                self.features[key] = (
                    self._without_gap_codes(found) if is_open else found
                )._replace(column=column)
            except CellError as fault:
                self._faults[key] = fault
        others = [key for key in columns if key not in wanted]
        if self._options.labelled:
            self._inherit(like.roles, others)
        elif Role.ID not in self._flagged:
            self._roles |= {key: {Role.ID} for key in others if not self._roles[key]}

    def _inherit(self, known: Roles, keys: list[str]) -> None:
        titles = {Role.ID: known.ids, Role.GROUP: known.groups, Role.SPLIT: (known.split,)}
        titles |= {Role.TIME: (known.time,), Role.WEIGHT: (known.weight,)}
        for key in keys:
            roles = {role for role in titles if key in (t.lower() for t in titles[role] if t)}
            self._roles[key] |= roles
            if not roles and self._roles[key] <= _SET_ASIDE:
                self._guess_for_split(key)
        if unused := [key for key in keys if not self._roles[key]]:
            note(f"The schema has no columns {shown(self._titles(unused))}, so they are not used.")

    def _infer(self) -> None:
        listed, guesses = self._flagged.get(Role.FEATURE, []), dict[str, Role | Doubt]()
        # A schema of arrays has no names to compare, so under it every column is a feature.
        is_open = not self._options.like_schema
        for key, column in self._table.columns.items():
            roles, guesser = self._roles[key], Guesser(self._table, column, self._labels)
            try:
                if roles <= {Role.FEATURE}:
                    guesses[key] = guesser.guess() if is_open else Role.FEATURE
                    self._adopt({key: guesses[key]})
                elif roles <= _SET_ASIDE:
                    self._guess_for_split(key)
                if any(role.is_feature for role in self._roles[key]):
                    self.features[key] = self._feature(guesser, self._roles[key], key in listed)
            except CellError as fault:
                self._faults[key] = fault
        plain = {k: f for k, f in self.features.items() if guesses.get(k) is Role.FEATURE}
        keys = hidden_ids.suspects(plain) if is_open else []
        guesses |= self._adopt(hidden_ids.record_numbers(self._table, self.features, keys))
        if not (self.keys(Role.GROUP) or Role.GROUP in self._flagged):
            keys = [key for key in keys if guesses[key] is Role.FEATURE]
            guesses |= self._adopt(hidden_ids.subjects(self.features, keys, self._labels))
        # One that would be a feature anyway can only be meant as part of the whole list.
        if any(guesses.get(key) is Role.FEATURE for key in listed):
            self._keep_only({key for r, ks in self._flagged.items() if r.is_feature for key in ks})

    def _adopt(self, guesses: dict[str, Role | Doubt]) -> dict[str, Role | Doubt]:
        for key, guess in guesses.items():
            if key in self._flagged.get(Role.FEATURE, ()):
                self._roles[key] |= (
                    {guess} if isinstance(guess, Role) and guess.is_feature else set()
                )
                continue
            self.features.pop(key, None)
            self._roles[key] = {guess} if isinstance(guess, Role) else set()
            self._doubts |= {key: guess} if isinstance(guess, Doubt) else {}
        return guesses

    def _feature(self, guesser: Guesser, roles: set[Role], is_listed: bool) -> Feature:
        column = guesser.column
        if holds_dates(column) and Role.CATEGORY not in roles:
            raise CellError(0, "it is a date, so make it an age or a duration")
        cells = guesser.cells
        if Role.CATEGORY in roles and (twins := column.twins()):
            cells = column.cells([long for _, long in twins])
        if Role.EMBEDDING in roles and (cells.words or not are_ids(cells.numbers)):
            raise CellError(0, f"an embedding needs whole numbers from 0 to {HIGHEST_ID:,}")
        is_category = Role.CATEGORY in roles or column.is_categorical
        is_category |= (
            is_listed and len(cells.words) > features.FEW_WORDS and not guesser.is_numeric
        )
        if Role.EMBEDDING in roles:
            return features.infer_feature(column.title, cells, is_category=False)
        return self._without_gap_codes(features.infer_feature(column.title, cells, is_category))

    def _without_gap_codes(self, feature: Feature) -> Feature:
        if self._options.scale == "none" or not self._options.labelled:
            return feature
        return features.without_gap_code(feature)

    def _guess_for_split(self, key: str) -> None:
        """A column that is no feature can still show which rows belong together."""
        with suppress(CellError):
            guess = Guesser(self._table, self._table.columns[key], self._labels).guess()
            self._roles[key] |= {r for r in (Role.GROUP, Role.TIME, Role.SPLIT) if r is guess}

    def _keep_only(self, listed: set[str]) -> None:
        others = [
            key
            for key, roles in self._roles.items()
            if key not in listed and all(role.is_feature for role in roles)
        ]
        for key in others:
            self._roles[key] = {Role.SKIPPED}
            for found in (self.features, self._faults):
                found.pop(key, None)
            if key in self._doubts and Role.GROUP not in self._doubts[key].choices:
                del self._doubts[key]
        if others:
            note(f"--feature-columns lists the features, so {shown(self._titles(others))} are not.")

    def _choose_among_guesses(self) -> None:
        """A flag overrules the guesses for its role, and some roles take only one column."""
        guesses = {
            role: [key for key in self.keys(role) if key not in self._flagged.get(role, ())]
            for role in (*_SINGLE, Role.GROUP)
        }
        chosen = {role: [] if role in self._flagged else keys for role, keys in guesses.items()}
        chosen[Role.TIME] = _best_times(self._table, chosen[Role.TIME])
        hints = {key: hint_of(self._table.columns[key].title) for key in chosen[Role.GROUP]}
        named = [key for key, hint in hints.items() if hint in (Hint.SUBJECT_ID, Hint.SUBJECT)]
        chosen[Role.GROUP] = named or chosen[Role.GROUP]
        for role, what in _SINGLE.items():
            if len(chosen[role]) > 1:
                raise InputError(
                    f"{self._table.name}: any of {shown(self._titles(chosen[role]))} could be "
                    f"{what}. Name one with {role.value}."
                )
        for role, keys in guesses.items():
            for key in set(keys) - set(chosen[role]):
                self._roles[key] = self._roles[key] - {role} or {Role.ID}

    def _describe_faults(self) -> str:
        table, faults = self._table, self._faults
        row = next(iter(faults.values())).row
        if len(faults) > 1 and all(f.row == row == 0 and f.is_of_one_cell for f in faults.values()):
            return (
                f"{table.place(row)} has words above the numbers of "
                f"{shown(self._titles([*faults]))}. If it is a second header, delete it."
            )
        causes = [
            f"{table.place(fault.row)}, column {table.columns[key].title!r}: {fault.cause}"
            for key, fault in list(faults.items())[:SHOWN]
        ]
        if self._options.like_schema:
            return f"{'; '.join(causes)}. Correct it."
        codes = ", or codes in --category-columns" * any(f.may_be_codes for f in faults.values())
        return f"{'; '.join(causes)}. Correct it, or name the column in --skip-columns{codes}."

    def _refuse_what_is_amiss(self) -> None:
        """In one message."""
        table, parts = self._table, [self._describe_faults()] if self._faults else []
        for key, (finding, choices) in list(self._doubts.items())[:SHOWN]:
            title = table.columns[key].title
            ways = (
                f"{r.value} {shlex.quote(title)} if it is {what}" for r, what in choices.items()
            )
            parts.append(f"The column {title!r} is unclear: {finding}. Add {', or '.join(ways)}.")
        if parts:
            raise InputError(f"{table.name}: {' '.join(parts)}")
        if odd := sorted(key for key in self.features if table.columns[key].lacking):
            lacking = table.columns[odd[0]].lacking
            other = next(sheet for sheet in table.sheets if sheet not in lacking)
            raise InputError(
                f"Only one of {other.name} and {lacking[0].name} has the columns {shown(odd)}. "
                "Add them to the other, or name them in --skip-columns."
            )


def _from_flags(table: Table, options: PrepareOptions) -> dict[Role, list[str]]:
    """The keys of the columns that each given flag names."""
    flagged = {}
    for role in Role:
        if given := getattr(options, role.value[2:].replace("-", "_")):
            is_off = given == NO_COLUMN and role in (Role.GROUP, Role.TIME)
            names = [] if is_off else [given] if isinstance(given, str) else given
            flagged[role] = table.keys(role.value, names)
        if role in _SINGLE and len(flagged.get(role, ())) > 1:
            raise InputError(f"{role.value} takes one column.")
    for role in (role for role in flagged if role.is_feature or role is Role.WEIGHT):
        for other in (Role.SKIPPED, Role.ID):
            for key in sorted({*flagged[role]} & {*flagged.get(other, ())}):
                title = table.columns[key].title
                raise InputError(f"{title!r} is in both {role.value} and {other.value}. Keep one.")
    return flagged


def _best_times(table: Table, keys: list[str]) -> list[str]:
    """Those that most rows have and that vary, and of several, the first that is in order."""
    columns = {key: table.columns[key] for key in keys}
    usable = [
        key
        for key, column in columns.items()
        if (known := ~column.texts.are_gaps).sum() > 1 and known[column.texts.index_of].mean() > 0.5
    ]
    for key in usable if len(usable) > 1 else []:
        with suppress(CellError):
            times = read_times(columns[key])
            if any(evidence.in_order(times, run) for run in table.runs):
                return [key]
    return usable
