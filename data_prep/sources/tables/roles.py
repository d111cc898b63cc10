"""Giving each of a table's columns its role, by a flag, by the schema of --like or by detection."""

import shlex
from contextlib import suppress

from fedpace.common.console import note
from fedpace.common.data.schema import Roles, Schema
from fedpace.common.errors import InputError
from fedpace.data_prep.numeric import HIGHEST_ID, are_ids
from fedpace.data_prep.options import NO_COLUMN, PrepareOptions
from fedpace.data_prep.source import Array
from fedpace.data_prep.sources.tables import features, heuristics, role_detection
from fedpace.data_prep.sources.tables.columns import CellError
from fedpace.data_prep.sources.tables.features import Feature
from fedpace.data_prep.sources.tables.heuristics import NameHint, name_hint
from fedpace.data_prep.sources.tables.joined import Table
from fedpace.data_prep.sources.tables.role_detection import Ambiguity, Role, RoleDetector
from fedpace.data_prep.sources.tables.sheet import SHOWN, keys_of, shown
from fedpace.data_prep.sources.tables.special_columns import holds_dates, read_times

_SINGLE = {Role.SPLIT: "the split", Role.TIME: "the time", Role.WEIGHT: "the weight"}
_UNUSED = {Role.ID, Role.SKIPPED}


class ColumnRoles:
    """The roles of all columns but the label and the user, with the features encoded."""

    def __init__(
        self, table: Table, labels: Array, options: PrepareOptions, has_images: bool = False
    ) -> None:
        """`labels` has the rank of each row's label."""
        self._table, self._labels, self._options = table, labels, options
        self._errors: dict[str, CellError] = {}
        self._ambiguities: dict[str, Ambiguity] = {}
        self._flagged = _from_flags(table, options)
        self.features: dict[str, Feature] = {}
        self._roles = {
            key: {role for role, keys in self._flagged.items() if key in keys}
            for key in table.columns
        }
        if (like := options.like_schema) and (like.columns or has_images):
            self._apply_schema(like)
        else:
            self._infer()
        self._resolve_conflicts()
        self._raise_errors()

    def keys(self, role: Role) -> list[str]:
        """Return the keys of the columns that have the role."""
        return [key for key, roles in self._roles.items() if role in roles]

    def titles(self, role: Role) -> list[str]:
        """Return the names of the columns that have the role."""
        return self._titles(self.keys(role))

    def detected_titles(self, role: Role) -> list[str]:
        """Return the names of the columns that have the role without a flag."""
        return self._titles([k for k in self.keys(role) if k not in self._flagged.get(role, ())])

    def holds_dates(self, title: str) -> bool:
        """Return whether the column of that name holds dates."""
        return any(c.title == title and holds_dates(c) for c in self._table.columns.values())

    def identifying(self) -> list[str]:
        """Return the keys of the columns that are stored with the samples for predictions to
        show."""
        shown_roles = {Role.ID, Role.GROUP, Role.TIME}
        return [k for k, r in self._roles.items() if r & shown_roles and Role.SKIPPED not in r]

    def for_schema(self) -> Roles:
        """Return the roles as the schema records them."""
        split, time, weight = (next(iter(self.titles(role)), None) for role in _SINGLE)
        ids, groups = tuple(self.titles(Role.ID)), tuple(self.titles(Role.GROUP))
        return Roles(ids=ids, groups=groups, split=split, time=time, weight=weight)

    def _titles(self, keys: list[str]) -> list[str]:
        return [self._table.columns[key].title for key in keys]

    def _apply_schema(self, like: Schema) -> None:
        columns, skipped = self._table.columns, self.keys(Role.SKIPPED)
        wanted = dict(zip(keys_of(c.name for c in like.columns), like.columns, strict=True))
        for sheet in self._table.sheets:
            if lacking := [
                c.name for k, c in wanted.items() if k not in sheet.columns or k in skipped
            ]:
                raise InputError(
                    f"{sheet.name} lacks columns that the schema has: {shown(lacking)}. "
                    "Add them, and leave them empty if they were not measured."
                )
        for key, column in wanted.items():
            self._roles[key].add(Role.FEATURE)
            try:
                if column.is_text:
                    self.features[key] = features.text_feature(
                        column.name, columns[key].free_text()
                    )
                    continue
                found = features.encode(column, columns[key].cells(column.categories))
                # Each site may have a code of its own, which the schema need not know.
                may_have_codes = like.scaling and not like.id_ranges
                self.features[key] = (
                    self._without_missing_codes(found) if may_have_codes else found
                )._replace(column=column)
            except CellError as error:
                self._errors[key] = error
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
            if not roles and self._roles[key] <= _UNUSED:
                self._detect_split_role(key)
        if unused := [key for key in keys if not self._roles[key]]:
            note(f"The schema has no columns {shown(self._titles(unused))}, so they are not used.")

    def _infer(self) -> None:
        listed, detected = self._flagged.get(Role.FEATURE, []), dict[str, Role | Ambiguity]()
        # A schema of arrays has no names to compare, so under it every column is a feature.
        may_detect = not self._options.like_schema
        for key, column in self._table.columns.items():
            roles, detector = self._roles[key], RoleDetector(self._table, column, self._labels)
            try:
                if roles <= {Role.FEATURE}:
                    detected[key] = detector.detect() if may_detect else Role.FEATURE
                    self._adopt({key: detected[key]})
                elif roles <= _UNUSED:
                    self._detect_split_role(key)
                if any(role.is_feature for role in self._roles[key]):
                    self.features[key] = self._feature(detector, self._roles[key], key in listed)
            except CellError as error:
                self._errors[key] = error
        self._adopt_only_text()
        plain = {k: f for k, f in self.features.items() if detected.get(k) is Role.FEATURE}
        keys = role_detection.possible_ids(plain) if may_detect else []
        detected |= self._adopt(
            role_detection.find_record_numbers(self._table, self.features, keys)
        )
        if not (self.keys(Role.GROUP) or Role.GROUP in self._flagged):
            keys = [key for key in keys if detected[key] is Role.FEATURE]
            detected |= self._adopt(role_detection.find_subjects(self.features, keys, self._labels))
        # Listing a column that would be a feature anyway means that the list is complete.
        if any(
            detected.get(key) is Role.FEATURE or Role.TEXT in self._roles[key] for key in listed
        ):
            self._keep_only({key for r, ks in self._flagged.items() if r.is_feature for key in ks})

    def _adopt_only_text(self) -> None:
        """Take a column of free text for the input, if the table has no other."""
        if self.features or self._errors or len(self._ambiguities) != 1:
            return
        ((key, ambiguity),) = self._ambiguities.items()
        if next(iter(ambiguity.choices)) is Role.TEXT:
            column, self._roles[key], self._ambiguities = self._table.columns[key], {Role.TEXT}, {}
            self.features[key] = features.text_feature(column.title, column.free_text())

    def _adopt(self, detected: dict[str, Role | Ambiguity]) -> dict[str, Role | Ambiguity]:
        for key, outcome in detected.items():
            if key in self._flagged.get(Role.FEATURE, ()):
                self._roles[key] |= (
                    {outcome} if isinstance(outcome, Role) and outcome.is_feature else set()
                )
                continue
            self.features.pop(key, None)
            self._roles[key] = {outcome} if isinstance(outcome, Role) else set()
            self._ambiguities |= {key: outcome} if isinstance(outcome, Ambiguity) else {}
        return detected

    def _feature(self, detector: RoleDetector, roles: set[Role], is_listed: bool) -> Feature:
        column = detector.column
        if Role.TEXT in roles:
            return features.text_feature(column.title, column.free_text())
        if holds_dates(column) and Role.CATEGORY not in roles:
            raise CellError(0, "it is a date, so make it an age or a duration")
        cells = detector.cells
        if Role.CATEGORY in roles and (equal_codes := column.equal_codes()):
            cells = column.cells([long for _, long in equal_codes])
        if Role.EMBEDDING in roles and (cells.words or not are_ids(cells.numbers)):
            raise CellError(0, f"an embedding needs whole numbers from 0 to {HIGHEST_ID:,}")
        is_category = Role.CATEGORY in roles or column.is_categorical
        is_category |= (
            is_listed and len(cells.words) > features.FEW_WORDS and not detector.is_numeric
        )
        if Role.EMBEDDING in roles:
            return features.infer_feature(column.title, cells, is_category=False)
        return self._without_missing_codes(features.infer_feature(column.title, cells, is_category))

    def _without_missing_codes(self, feature: Feature) -> Feature:
        if self._options.scale == "none" or not self._options.labelled:
            return feature
        return features.without_missing_code(feature)

    def _detect_split_role(self, key: str) -> None:
        """Detect whether a column that is not a feature still gives groups, times or the split."""
        with suppress(CellError):
            outcome = RoleDetector(self._table, self._table.columns[key], self._labels).detect()
            self._roles[key] |= {r for r in (Role.GROUP, Role.TIME, Role.SPLIT) if r is outcome}

    def _keep_only(self, listed: set[str]) -> None:
        others = [
            key
            for key, roles in self._roles.items()
            if key not in listed and all(role.is_feature for role in roles)
        ]
        for key in others:
            self._roles[key] = {Role.SKIPPED}
            for found in (self.features, self._errors):
                found.pop(key, None)
            if key in self._ambiguities and Role.GROUP not in self._ambiguities[key].choices:
                del self._ambiguities[key]
        if others:
            note(f"{shown(self._titles(others))} are not in --feature-columns, and are skipped.")

    def _resolve_conflicts(self) -> None:
        """Let flags override the detected roles, and keep one column for roles that take one."""
        detected = {
            role: [key for key in self.keys(role) if key not in self._flagged.get(role, ())]
            for role in (*_SINGLE, Role.GROUP)
        }
        chosen = {role: [] if role in self._flagged else keys for role, keys in detected.items()}
        chosen[Role.TIME] = _best_times(self._table, chosen[Role.TIME])
        hints = {key: name_hint(self._table.columns[key].title) for key in chosen[Role.GROUP]}
        named = [
            key for key, hint in hints.items() if hint in (NameHint.SUBJECT_ID, NameHint.SUBJECT)
        ]
        chosen[Role.GROUP] = named or chosen[Role.GROUP]
        for role, what in _SINGLE.items():
            if len(chosen[role]) > 1:
                raise InputError(
                    f"{self._table.name}: any of {shown(self._titles(chosen[role]))} could be "
                    f"{what}. Name one with {role.value}."
                )
        for role, keys in detected.items():
            for key in set(keys) - set(chosen[role]):
                self._roles[key] = self._roles[key] - {role} or {Role.ID}

    def _describe_errors(self) -> str:
        table, errors = self._table, self._errors
        row = next(iter(errors.values())).row
        if len(errors) > 1 and all(f.row == row == 0 and f.is_of_one_cell for f in errors.values()):
            return (
                f"{table.describe_row(row)} has words above the numbers of "
                f"{shown(self._titles([*errors]))}. If it is a second header, delete it."
            )
        causes = [
            f"{table.describe_row(error.row)}, column {table.columns[key].title!r}: {error.cause}"
            for key, error in list(errors.items())[:SHOWN]
        ]
        if self._options.like_schema:
            return f"{'; '.join(causes)}. Correct it."
        codes = ", or codes in --category-columns" * any(f.may_be_codes for f in errors.values())
        return f"{'; '.join(causes)}. Correct it, or name the column in --skip-columns{codes}."

    def _raise_errors(self) -> None:
        """Raise one error that lists every unusable or ambiguous column."""
        table, parts = self._table, [self._describe_errors()] if self._errors else []
        for key, (finding, choices) in list(self._ambiguities.items())[:SHOWN]:
            title = table.columns[key].title
            ways = (
                f"{r.value} {shlex.quote(title)} if it is {what}" for r, what in choices.items()
            )
            parts.append(f"The column {title!r} is unclear: {finding}. Add {', or '.join(ways)}.")
        if parts:
            raise InputError(f"{table.name}: {' '.join(parts)}")
        if partial := sorted(key for key in self.features if table.columns[key].lacking):
            lacking = table.columns[partial[0]].lacking
            other = next(sheet for sheet in table.sheets if sheet not in lacking)
            raise InputError(
                f"Only one of {other.name} and {lacking[0].name} has the columns {shown(partial)}. "
                "Add them to the other, or name them in --skip-columns."
            )


def _from_flags(table: Table, options: PrepareOptions) -> dict[Role, list[str]]:
    """Return the keys of the columns that each given flag names."""
    flagged = {}
    for role in Role:
        if given := getattr(options, role.value[2:].replace("-", "_")):
            is_off = given == NO_COLUMN and role in (Role.GROUP, Role.TIME)
            names = [] if is_off else [given] if isinstance(given, str) else given
            flagged[role] = table.keys(role.value, names)
        if role in _SINGLE and len(flagged.get(role, ())) > 1:
            raise InputError(f"{role.value} takes one column.")
    for role in (role for role in flagged if role.is_feature or role is Role.WEIGHT):
        others = (Role.CATEGORY, Role.EMBEDDING) * (role is Role.TEXT)
        for other in (Role.SKIPPED, Role.ID, *others):
            for key in sorted({*flagged[role]} & {*flagged.get(other, ())}):
                title = table.columns[key].title
                raise InputError(f"{title!r} is in both {role.value} and {other.value}. Keep one.")
    return flagged


def _best_times(table: Table, keys: list[str]) -> list[str]:
    """Keep the time columns that vary and that most rows have, or the first that is in order."""
    columns = {key: table.columns[key] for key in keys}
    usable = [
        key
        for key, column in columns.items()
        if (known := ~column.texts.is_missing).sum() > 1
        and known[column.texts.index_of].mean() > 0.5
    ]
    for key in usable if len(usable) > 1 else []:
        with suppress(CellError):
            times = read_times(columns[key])
            if any(heuristics.in_order(times, run) for run in table.runs):
                return [key]
    return usable
