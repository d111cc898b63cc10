"""Real sites in memory: each with its own data, folder, policy and certificate."""

import csv
import io

import numpy as np

import fedpace
from fedpace.client.policy import SitePolicy
from fedpace.client.results import ResultFolder
from fedpace.client.rules import Rules
from fedpace.client.site import Site
from fedpace.common.config.settings import to_config
from fedpace.common.protocol.training import TrainRequest
from fedpace.report.survey import as_csv
from fedpace.runs.replay import prepare_replay
from fedpace.server.run.loop import run_to_end
from fedpace.server.run.starting import go_on_without
from fedpace.server.run.survey import survey
from fedpace.server.storage.run_folder import RunFolder
from fedpace.server.storage.run_record import RunRecord, Runtime
from tests.support import memory
from tests.support.without_keras.numpy_engine import NumpyModel


class Certified:
    """Makes a transport know each node by its folder, as it would by a certificate."""

    revoked = frozenset()

    def site_of(self, number):
        return self.nodes[number].site.root.name if number in self.nodes else None

    def site_names(self):
        return set(map(self.site_of, self.nodes)) | self.revoked

    def barred(self):
        return dict.fromkeys(self.revoked, "its certificate has been revoked")

    def revoke(self, name):
        self.revoked |= {name}
        self.leave(name)


class CertifiedTransport(Certified, memory.MemoryTransport):
    pass


def patients(name, rows=60, pain=("dull", "sharp"), classes=("no", "yes"), shift=0):
    """Return a hospital's table, with its own split. Every seventh pressure is missing."""
    rng = np.random.default_rng(list(name.encode()))
    age, pressure = rng.integers(30, 80, rows) + shift, rng.normal(130 + shift, 15, rows).round(1)
    risk = (age - age.mean()) / 10 + rng.normal(0, 0.5, rows)
    return {
        "user": [name] * rows,
        "age": age.tolist(),
        "pressure": [None if row % 7 == 3 else value for row, value in enumerate(pressure)],
        "smoker": rng.integers(0, 2, rows).tolist(),
        "pain": [pain[row % len(pain)] for row in range(rows)],
        "split": ["test" if row % 4 == 0 else "train" for row in range(rows)],
        "label": [classes[rank * len(classes) // rows] for rank in risk.argsort().argsort()],
    }


class Consortium:
    """The sites of one test, and their runs."""

    def __init__(self, folder):
        self.folder, self.runs, self.data = folder, 0, {}

    def site(self, name, source=None, rules=None, keeps=False, code=(), prepare=(), **options):
        """Return a node. Its data is prepared the first time, from `source` or from `patients`."""
        if source is not None or name not in self.data:
            source, out = patients(name) if source is None else source, self.folder / "data" / name
            is_table = isinstance(source, dict)
            self.data[name] = (
                fedpace.prepare(source, out, **dict(prepare)).path if is_table else source
            )
        policy = SitePolicy(*code, rules=None if rules is None else Rules(**rules))
        options["results"] = ResultFolder(self.folder / "out" / name, NumpyModel) if keeps else None
        site = Site(self.folder / "state" / name)
        return memory.node(
            self.data[name], name, is_device=True, site=site, policy=policy, **options
        )

    def start(self, nodes, settings=(), meddle=None, **options):
        self.runs += 1
        config = to_config({"rounds": 4, "train.batch_size": 10, "nodes.wait": 20} | dict(settings))
        record = RunRecord(config=config, runtime=Runtime(on="server", nodes=len(nodes)))
        return self._finish(RunFolder(self.last, record), nodes, meddle, **options)

    def resume(self, nodes, without=(), meddle=None, **options):
        return self._finish(RunFolder(self.last), nodes, meddle, without, **options)

    @property
    def last(self):
        return self.folder / f"run-{self.runs}"

    def replay(self, names):
        """Replay the last run on those sites' datasets, and return it if it is exact."""
        replay = prepare_replay(self.last, {}, self.folder / f"replay-{self.runs}")
        memory.finish(replay.run, [memory.node(self.data[name], name) for name in names])
        assert replay.first_difference() is None
        return replay.run.path

    def _finish(self, run, nodes, meddle, without=(), certified=True, revoked=()):
        transport = (CertifiedTransport if certified else memory.MemoryTransport)(nodes, meddle)
        transport.revoked = frozenset(revoked)
        with run, transport.clock.installed():
            go_on_without(run, list(without))
            run_to_end(run, transport, NumpyModel)
        return run.path


def at_rounds(**actions):
    """Return a `meddle` that calls `actions["r3"](transport)` once, during round 3."""

    def meddle(transport, node, request, response):
        if isinstance(request.content, TrainRequest):
            actions.pop(f"r{request.content.round}", lambda _: None)(transport)

    return meddle


def interrupt(_):
    raise KeyboardInterrupt


def figures(nodes, meddle=None, **keys):
    """Return the sites' statistics, and the rows of their CSV file by column and figure."""
    transport = CertifiedTransport(nodes, meddle)
    with transport.clock.installed():
        found = survey(transport, to_config(keys), len(nodes))
    rows = csv.DictReader(io.StringIO(as_csv(found).decode()))
    return found, {(row.pop("column"), row.pop("figure")): row for row in rows}
