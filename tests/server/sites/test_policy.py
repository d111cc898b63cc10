"""A site's policy, against runs that say what they will do and against requests that do not."""

import hashlib
import json

import pytest

from fedpace.client.rules import Rules
from fedpace.common.data.schema_file import read_schema
from fedpace.common.errors import InputError, RunError
from fedpace.common.protocol.handshake import InfoRequest, SetupResponse
from fedpace.common.protocol.messages import Request
from fedpace.common.protocol.training import TrainRequest
from tests.support.helpers import record, table
from tests.support.sites import patients
from tests.support.without_keras.numpy_engine import NumpyEngine

SECURE = {"privacy.secure_aggregation": True}
PRIVATE = {"privacy.unit": "sample", "privacy.clip": 1, "privacy.epsilon": 2, "rounds": 2}
PRIVATE |= {"privacy.public_schema": True, "train.lr": 1e-4}
PLAIN = {"scale": "none", "missing": "drop"}


def pair(sites, rules, **options):
    return [sites.site("north", rules=rules, **options), sites.site("south", **options)]


def audit(sites, name):
    lines = (sites.folder / "state" / name / "audit.jsonl").read_text().splitlines()
    return list(map(json.loads, lines))


@pytest.mark.parametrize(
    ("rules", "keys", "cause"),
    [
        ({"require_secure_aggregation": True}, {}, "require_secure_aggregation: .*=true"),
        ({"require_dp_sgd": True}, {}, "require_dp_sgd"),
        ({"require_dp_sgd": True}, PRIVATE | {"privacy.noise": "seeded"}, "require_dp_sgd"),
        ({"require_dp_sgd": True}, PRIVATE | {"privacy.unit": "user"}, "require_dp_sgd"),
        ({"epsilon": 1.5}, PRIVATE, "epsilon = 1.5: the run needs 2"),
        (
            {"epsilon": 9},
            PRIVATE | {"privacy.epsilon": None, "privacy.noise_multiplier": 5},
            "Set privacy.epsilon",
        ),
        ({"epsilon": 9}, PRIVATE | {"privacy.delta": 0.001}, "delta = 1e-05"),
        ({"min_rows": 50}, {}, "min_rows = 50: .* fewer training rows"),
        ({"min_rows": 20}, {}, "fewer test rows"),
        ({"min_rows": 10}, {"eval.validation": 0.1}, "fewer validation rows"),
        ({"min_rows": 11}, {"train.steps": 1}, "Raise train.steps"),
        ({"min_rows": 5}, {"eval.metric": "auc"}, "AUC"),
    ],
)
def test_a_run_that_breaks_a_rule_is_declined_before_round_1(sites, rules, keys, cause):
    with pytest.raises(InputError, match=cause) as refusal:
        sites.start(pair(sites, rules, prepare=PLAIN), keys)
    assert "north" in str(refusal.value) and not sites.last.exists()
    log = audit(sites, "north")
    assert "The site declines under its rule" in log[-1]["refused"]
    assert "TrainRequest" not in {entry["request"] for entry in log + audit(sites, "south")}


@pytest.mark.parametrize(
    ("rules", "keys"),
    [
        ({"require_secure_aggregation": True, "min_rows": 5}, SECURE | {"eval.metric": "auc"}),
        ({"require_dp_sgd": True, "min_rows": 5}, PRIVATE),
        ({"epsilon": 2, "require_secure_aggregation": True}, PRIVATE | SECURE),
    ],
)
def test_a_run_that_keeps_the_rules_trains(sites, rules, keys):
    run = sites.start(pair(sites, rules, prepare=PLAIN, keeps=True), keys | {"train.lr": 1e-4})
    assert {row["status"] for row in table(run, "ledger")} == {"complete"}
    assert not any("refused" in entry for entry in audit(sites, "north"))


@pytest.mark.parametrize(
    ("rules", "allowed"),
    [
        ({"require_secure_aggregation": True}, {"MomentsRequest", "FinalModel"}),
        ({"require_dp_sgd": True}, {"FinalModel"}),
        ({"min_rows": 50}, {"MomentsRequest", "SummaryRequest", "FinalModel"}),
    ],
)
def test_a_server_that_lies_about_its_terms_gets_nothing(sites, rules, allowed):
    """Each request of an open run goes to a strict site, which was never told of that run."""
    asked = []
    keys = {
        "measure.dissimilarity": True,
        "selection.name": "power-of-choice",
        "eval.validation": 0.3,
    }
    nodes = pair(sites, {"share_own_model": True}, keeps=True)
    keys |= {"train.clients_per_round": 1}
    sites.start(nodes, keys, lambda _, node, request, __: asked.append((node.name, request)))
    strict, answered, kinds = sites.site("north", rules=rules), set(), set()
    for request in (request for name, request in asked if name == "north"):
        kinds.add(kind := type(request.content).__name__)
        try:
            response = strict.handle(request)
            answered.add(kind)
        except RunError as error:
            assert "declines under its rule" in str(error)
            continue
        assert kind != "SummaryRequest" or response.content.rows is None
    assert len(kinds) == 10
    # The moments are masked, and the final model's answer is empty.
    assert answered <= {"InfoRequest", *allowed}


def test_a_budget_lasts_across_runs_and_restarts(sites):
    def start(**keys):
        return sites.start(pair(sites, {"epsilon": 5}, prepare=PLAIN), PRIVATE | keys)

    first, second = start(), start()
    with pytest.raises(InputError, match="needs 2, and earlier runs have left 1"):
        start()
    stored = json.loads((sites.folder / "state/north/privacy-budget.json").read_text())
    assert stored["runs"] == {record(run)["id"]: 2 for run in (first, second)}


def test_only_listed_code_runs(sites, tmp_path):
    (part := tmp_path / "part.py").write_text(
        "import fedpace\nimport my_factor\n\nclass Half(fedpace.ClientPart):\n"
        "    def after_training(self, trip, state):\n        trip.delta *= my_factor.F\n"
    )
    (module := tmp_path / "my_factor.py").write_text("F = 0.5\n")
    digests = [hashlib.sha256(file.read_bytes()).hexdigest() for file in (part, module)]

    def start(allowed):
        nodes = pair(sites, {"allowed_code": allowed}, code=(None, None, f"{part}:Half"))
        return sites.start(nodes, {"train.part": f"{part}:Half"})

    assert record(start([digests[0].upper(), digests[1]]))["status"] == "complete"
    for allowed, file, digest in (([], part, digests[0]), (digests[:1], module, digests[1])):
        with pytest.raises(InputError, match=f"allowed_code: {file.name} has the digest {digest}"):
            start(allowed)


def test_rare_categories_and_labels_and_short_trips_stay_at_the_site(sites):
    north, sent = patients("north"), []
    north["pain"][1], north["label"][1] = "unheard-of", "rare"
    nodes = [sites.site("north", north, {"min_rows": 12}, step_rate=1), sites.site("south")]
    keys = {"stragglers.deadline": 1.5, "algorithm.partial_work": "keep"}
    run = sites.start(nodes, keys, lambda _, node, __, response: sent.append((node.name, response)))
    assert read_schema(run).columns[-1].categories == ("dull", "sharp")
    ours = [response for name, response in sent if name == "north"]
    assert not any("unheard-of" in str(response.content) for response in ours)
    (setup,) = (each.content for each in ours if isinstance(each.content, SetupResponse))
    assert not setup.targets.counts
    trips = [row for row in table(run, "ledger") if row["node"] == "north"]
    assert {(row["status"], row["steps_done"]) for row in trips} == {("dropped", "0")}


def test_an_error_that_may_quote_data_stays_in_the_audit_log(sites):
    class Failing(NumpyEngine):
        def begin(self, weights, samples, task, *rest):
            if task.round == 2:
                raise ValueError("patient 4711")
            return super().begin(weights, samples, task, *rest)

    run = sites.start([sites.site("north", rules={}, engine=Failing), sites.site("south")])
    assert not any(b"4711" in file.read_bytes() for file in run.glob("*.*"))
    assert sum("4711" in entry.get("cause", "") for entry in audit(sites, "north")) == 1


def test_the_audit_log_has_every_exchange_and_no_share(sites):
    seen = []
    sites.start(
        pair(sites, None), SECURE, lambda _, node, *exchange: seen.append((node.name, *exchange))
    )
    log, ours = audit(sites, "north"), [each[1:] for each in seen if each[0] == "north"]
    assert [entry["request"] for entry in log] == [type(q.content).__name__ for q, _ in ours]
    for entry, (request, response) in zip(log, ours, strict=True):
        size = entry["sent"].get("arrays", {"bytes": 0})["bytes"]
        assert size == sum(array.nbytes for array in response.arrays)
        if isinstance(request.content, TrainRequest):
            assert entry["asked"]["round"] == request.content.round
        if entry["request"] == "UnmaskRequest":
            assert entry["sent"]["shares"].endswith("characters)")


def test_a_site_that_cannot_keep_its_log_sends_nothing(sites, toy_data):
    (sites.folder / "state/north/audit.jsonl").mkdir(parents=True)
    with pytest.raises(RunError, match="cannot write its audit log"):
        sites.site("north", toy_data).handle(Request(InfoRequest()))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "has no rules"),
        ("min_row = 5", "min_row is no rule. Did you mean min_rows"),
        ("min_rows = 0", "min_rows = 0 should be greater"),
        ("min_rows = true", "should not be true or false"),
        ('allowed_code = ["model.py"]', "SHA-256"),
        ("delta = 1e-6", "without epsilon"),
        ("share_own_model = true\nepsilon = 3", "share_own_model"),
        ("[policy]\nmin_rows = 5", "policy is no rule"),
    ],
)
def test_a_mistake_in_a_policy_is_named(tmp_path, text, cause):
    (file := tmp_path / "policy.toml").write_text(text)
    with pytest.raises(InputError, match=cause):
        Rules.read(file)
