"""Read the examples on a page of the manual, run them, and compare the output that it shows.

A page's fenced blocks mean:

- `sh`: commands, which run in order in one folder.
- `python`: a script, unless it is a file.
- `text`, straight after one of those: lines of its output, in order. Lines may be left out, and
  `...` stands for any text.
- any block after a paragraph that says "Save this as `NAME`": a file. So is a class that a
  command on the page names as `FILE.py:Class`.

An HTML comment on the line before a block marks an exception, with its reason:

- `<!-- not run: REASON -->`: its fedpace commands are only parsed.
- `<!-- slow: REASON -->`: the same, except under FEDPACE_TEST_RECORD=all.
- `<!-- figures vary: REASON -->`: its output's words are compared, and not its numbers.

With FEDPACE_TEST_RECORD=1, each line of a stale output block is replaced by the nearest real line,
and an empty block gets the whole output. With `all`, every block is run and refreshed.
"""

import io
import math
import os
import re
import shlex
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import cache
from pathlib import Path
from string import Template
from unittest.mock import patch

import typer

from fedpace.cli import app, execute
from fedpace.common.config import settings
from tests.support.helpers import ROOT, TIMEOUT, command
from tests.support.processes import free_port

RECORD = os.environ.get("FEDPACE_TEST_RECORD")
_BLOCK = re.compile(
    r"^(?:<!-- (?P<mark>not run|slow|figures vary): \S.*? -->\n)?"
    r"```(?P<language>\w*)\n(?P<code>(?s:.*?))^```\n"
    r"(?:\n```text\n(?P<output>(?s:.*?))^```\n)?",
    re.MULTILINE,
)
_FIGURE = re.compile(r"(\b[0-9a-f]{10,}\b|\d+:\d\d:\d\d|[-+]?\d+(?:,\d{3})*(?:\.\d+)?)")
# The server and its nodes must use one engine, and a process can load only one Keras backend.
_NEEDS_OWN_PROCESS = re.compile(r"--on (cluster|simulation)|engine=jax")
_STARTS_WORKERS = re.compile(r"--on cluster|fedpace study (?!.*--dry-run)|fedpace\.(run|study)\(")


@dataclass
class Block:
    """One fenced block of a page."""

    language: str
    code: str
    mark: str | None
    file: str | None
    shown: str | None
    shown_span: tuple[int, int]


def blocks(text):
    """Return the fenced blocks of a page, each with the output that follows it."""
    found = []
    for match in _BLOCK.finditer(text):
        paragraph = text[: match.start()].rstrip().rpartition("\n\n")[2]
        files = re.findall(r"[Ss]ave\s+this\s+as\s+`([^`]+)`", paragraph)
        for name in re.findall(r"^class (\w+)", match["code"], re.MULTILINE):
            files += re.findall(rf"=(\w+\.py):{name}\b", text)
        language, code, mark, shown = match.group("language", "code", "mark", "output")
        found.append(
            Block(language, code, mark, next(iter(files), None), shown, match.span("output"))
        )
    return found


def commands(script, variables):
    """Yield the words of each command in a shell script, with its variables expanded."""
    for line in script.replace("\\\n", "").splitlines():
        words = shlex.split(Template(line).safe_substitute(variables), comments=True)
        if len(words) == 1 and (assignment := re.fullmatch(r"(\w+)=(.*)", words[0])):
            variables[assignment[1]] = assignment[2]
        elif words:
            yield words


def check_parses(arguments):
    """Raise an error unless the fedpace command exists, with all its flags and config keys."""
    subcommands = typer.main.get_command(app).commands
    name, *rest = arguments
    values = subcommands[name].make_context(name, list(rest)).params
    values = [value for flag, value in values.items() if flag != "data"]
    words = [word for value in values if isinstance(value, list | tuple) for word in value]
    changes = settings.from_words(word for word in words if "=" in word)
    if name == "study":
        from fedpace.studies import overrides
        from fedpace.studies.design import Design

        if not rest[0].endswith(".toml"):
            Design.read(rest[0])
        overrides.from_words(words)
        flags = {flag.lstrip("-") for each in subcommands["prepare"].params for flag in each.opts}
        known = {*settings.KEYS, "arms", "dataset", "study.seeds", "study.target"}
        known |= {f"prepare.{flag.replace('-', '_')}" for flag in flags}
        for key in changes:
            assert re.sub(r"^(arms|datasets)\.[^.]+\.", "", key) in known, key
    else:
        # Checking this key would read its file.
        changes.pop("fleet.file", None)
        settings.to_config(changes)


def is_shown(shown, real, check_figures=True):
    """Return whether the lines of `shown` all occur in `real`, in order."""
    remaining = iter(real.splitlines())
    return all(
        any(_line_matches(line, candidate, check_figures) for candidate in remaining)
        for line in shown.splitlines()
        if line.strip() not in ("", "...")
    )


def _line_matches(shown, real, check_figures):
    parts = _FIGURE.split(re.sub("─+", "─", " ".join(shown.split())))
    texts = (".*".join(map(re.escape, text.split("..."))) for text in parts[::2])
    match = re.fullmatch(_FIGURE.pattern.join(texts), re.sub("─+", "─", " ".join(real.split())))
    return bool(match) and (not check_figures or all(map(_is_near, parts[1::2], match.groups())))


def _is_near(shown, real):
    """Counts must be equal. Scores move a little with the CPU type; digests and times, freely."""
    if re.fullmatch(r"[0-9a-f]{10,}|.*:.*", shown):
        return True
    if "." not in shown or "." not in real:
        return shown == real
    first, second = (float(figure.replace(",", "")) for figure in (shown, real))
    return math.isclose(first, second, rel_tol=0.03, abs_tol=0.002)


def refreshed(shown, real):
    """Return `shown` with each line replaced by the most similar line of `real`, in order."""
    old = shown.splitlines()
    new = [line.rstrip() for line in real.splitlines() if line.strip()]

    def words(line):
        return _FIGURE.sub("0", " ".join(line.split()))

    @cache
    def align(i, j):
        """Return the best total similarity of old[i:] to new[j:], and the lines that give it."""
        if i == len(old):
            return 0, []
        if old[i].strip() in ("", "..."):
            score, lines = align(i + 1, j)
            return score, [old[i], *lines]
        choices = [align(i + 1, j)]
        for k in range(j, len(new)):
            score, lines = align(i + 1, k + 1)
            is_shortened = "..." in old[i] and _line_matches(old[i], new[k], True)
            similarity = SequenceMatcher(None, words(old[i]), words(new[k])).ratio()
            score += 1 if is_shortened else similarity + _line_matches(old[i], new[k], True) / 100
            choices.append((score, [old[i] if is_shortened else new[k], *lines]))
        return max(choices, key=lambda choice: choice[0])

    return "".join(f"{line}\n" for line in (align(0, 0)[1] if old else new))


class Reader:
    """Someone who follows a page from top to bottom, in the current folder."""

    def __init__(self, processes):
        self._processes, self._port = processes, str(free_port())
        self._variables, self._namespace = {}, {}

    def follow(self, page):
        """Run the page's examples, check the output that it shows, and return all real output."""
        text, outputs, stale = page.read_text(encoding="utf-8"), [], []
        for block in blocks(text):
            if block.file:
                Path(block.file).write_text(block.code, encoding="utf-8")
            elif block.mark == "not run" or (block.mark == "slow" and RECORD != "all"):
                self._parse(block)
            elif block.language in ("sh", "python"):
                # TensorFlow takes seconds to start in each child process, so those train on NumPy,
                # whose figures differ. The figures on the page are recorded with Keras.
                on_numpy = not RECORD and bool(_STARTS_WORKERS.search(block.code))
                outputs.append(real := self._run(block, on_numpy))
                is_exact = not on_numpy and block.mark != "figures vary"
                if block.shown is not None and (
                    RECORD == "all" or not (block.shown and is_shown(block.shown, real, is_exact))
                ):
                    stale.append((block, real))
        for block, real in reversed(stale):
            assert RECORD, (
                f"{page.name} shows\n{block.shown}but the output is\n{real}\n"
                "Run this test with FEDPACE_TEST_RECORD=1 to refresh the page."
            )
            start, end = block.shown_span
            text = text[:start] + refreshed(block.shown, real) + text[end:]
            page.write_text(text, encoding="utf-8")
        return "".join(outputs)

    def _parse(self, block):
        if block.language == "python":
            compile(block.code, "example", "exec")
        elif block.language == "sh":
            for words in commands(block.code, self._variables):
                if "fedpace" in words:
                    check_parses([w for w in words[words.index("fedpace") + 1 :] if w != "&"])

    def _run(self, block, on_numpy):
        environment = {"PYTHONPATH": str(ROOT / "tests/support/without_keras")} if on_numpy else {}
        with patch.dict(os.environ, environment):
            if block.language == "python":
                with redirect_stdout(io.StringIO()) as printed:
                    exec(block.code, self._namespace)
                output = printed.getvalue()
            else:
                script = block.code.replace("8080", self._port)
                if block.shown is None and "rounds=" not in script:
                    # No figure depends on the default of 200 rounds.
                    script = re.sub(
                        r"^fedpace run (\S+\.toml )?", r"\g<0>rounds=3 ", script, flags=re.M
                    )
                output = self._run_script(script)
        return output.replace(self._port, "8080").replace(f"{Path.cwd()}/", "")

    def _run_script(self, script):
        output, background = "", []
        with ThreadPoolExecutor() as threads:
            for words in commands(script, self._variables):
                if words[0] == "cd":
                    os.chdir(words[1])
                elif words[0] != "fedpace":
                    output += subprocess.check_output(words, text=True)
                elif words[-1] == "&":
                    # A client, which gives up soon if its server has failed to start.
                    assert self._port in " ".join(words), "Give the client an explicit --server."
                    background.append(threads.submit(execute, [*words[1:-1], "--wait", "30"]))
                elif _NEEDS_OWN_PROCESS.search(script):
                    output += self._processes.fedpace(*words[1:]).finish()
                else:
                    done = command(*words[1:], *["--jobs", 1] * (words[1] == "study"))
                    output += done.stderr + done.stdout
        assert not any(client.result(TIMEOUT) for client in background)
        return output
