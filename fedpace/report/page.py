"""The report as one HTML page with the runs' settings, and as a fragment for notebooks."""

import base64
import json
from dataclasses import dataclass
from importlib.metadata import version

from jinja2 import Environment, PackageLoader, StrictUndefined

from fedpace.common.config.sections import ROUND_LIMIT
from fedpace.common.config.settings import Settings
from fedpace.report import scoreboard, verdict, wording
from fedpace.report.sites import SiteTables
from fedpace.studies.analysis import Analysis, Scenario
from fedpace.studies.labels import value_text
from fedpace.studies.trial import Trial


@dataclass(frozen=True)
class RenderedFigure:
    """A figure as SVG, with its file's stem and its caption."""

    stem: str
    caption: str
    svg: bytes

    @property
    def url(self) -> str:
        """The data URL that embeds it in the page."""
        return f"data:image/svg+xml;base64,{base64.b64encode(self.svg).decode()}"


Sections = dict[str, list[RenderedFigure]]

TEMPLATES = Environment(
    loader=PackageLoader("fedpace.report"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
TEMPLATES.globals.update(
    scoreboard=scoreboard, verdict=verdict, wording=wording, SiteTables=SiteTables
)


def render(analysis: Analysis, overview: list[RenderedFigure], figures: list[Sections]) -> str:
    """Return the page. `overview` spans the scenarios, and `figures` has an item for each."""
    return TEMPLATES.get_template("report.html").render(
        analysis=analysis,
        overview=overview,
        figures=figures,
        shared_settings=_shared_settings(analysis),
        arm_settings=[_arm_settings(analysis, scenario) for scenario in analysis.scenarios],
        version=version("fedpace"),
    )


def fragment(analysis: Analysis) -> str:
    """Return the verdict and the tables as HTML for a notebook."""
    return TEMPLATES.get_template("notebook.html").render(analysis=analysis)


def _shared_settings(analysis: Analysis) -> dict[str, str]:
    """Return the settings that all runs share, and the machines that they ran on."""
    records = analysis.records
    facts = {
        "seeds": (str(trial.entry.seed) for trial in analysis.trials),
        "runtime": (record.runtime.on for record in records),
        "cpu": (record.cpu for record in records),
        "versions": (", ".join(map(" ".join, record.versions.items())) for record in records),
    }
    found = {name: "; ".join(dict.fromkeys(values)) for name, values in facts.items()}
    return _as_text(_common(analysis, analysis.trials), {}) | {k: v for k, v in found.items() if v}


def _arm_settings(analysis: Analysis, scenario: Scenario) -> dict[str, dict[str, str]]:
    """Return the settings that set the scenario apart from the study, and each arm from it."""
    everywhere, here = _common(analysis, analysis.trials), _common(analysis, scenario.trials)
    groups = {"All arms of this scenario": _as_text(here, everywhere)}
    for arm in scenario.arms:
        groups[arm.title] = _as_text(_common(analysis, arm.chosen.trials), here)
    return {title: values for title, values in groups.items() if values}


def _common(analysis: Analysis, trials: list[Trial]) -> Settings:
    first, *rest = [_settings(analysis, trial) for trial in trials if trial.record] or [{}]
    return {key: value for key, value in first.items() if all(o.get(key) == value for o in rest)}


def _settings(analysis: Analysis, trial: Trial) -> Settings:
    assert trial.record
    prepared = analysis.study.prepared.get(trial.entry.data or "", {})
    found = trial.settings | {f"prepare.{key}": value for key, value in prepared.items()}
    if data := trial.record.dataset:
        found["model.name"] = found["model.name"] or data.default_model
        found["eval.metric"] = trial.metric.name
        noun = {"multilabel": "labels", "multitask": "outputs"}.get(data.task, "classes")
        task = "regression" if data.task == "regression" else f"{data.classes:,} {noun}"
        found["dataset"] = (
            f"{data.users:,} users, {task}, {data.train_samples:,} train and "
            f"{data.test_samples:,} test samples"
        )
    if privacy := trial.record.privacy:
        found |= {"privacy.sampling": privacy.sampling, "privacy relation": privacy.relation}
    return found | {"seed": None} | ({"rounds": None} if found["rounds"] == ROUND_LIMIT else {})


def _as_text(settings: Settings, already_shown: Settings) -> dict[str, str]:
    return {
        key: json.dumps(value, ensure_ascii=False) if isinstance(value, list) else value_text(value)
        for key, value in settings.items()
        if value not in (None, []) and key not in already_shown
    }
