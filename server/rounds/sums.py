"""Asking nodes for masked parts, of which the server can read only the sum."""

from dataclasses import replace

from fedpace.common.protocol.evaluation import EvaluateRequest, PersonalEvaluateRequest
from fedpace.common.protocol.messages import Content, Response, RpcFailure
from fedpace.common.protocol.secure import SumMasks
from fedpace.common.protocol.sums import SumRequest
from fedpace.common.protocol.training import LossRequest
from fedpace.common.secure import totals
from fedpace.common.secure.totals import Totals
from fedpace.server.federation import Federation
from fedpace.server.nodes.registry import NodeRequest, Query

_FIELDS = {EvaluateRequest: "scores", PersonalEvaluateRequest: "personal", LossRequest: "loss"}


def secure_sum(
    federation: Federation, requests: list[NodeRequest], counts: int, fewest_nodes: int
) -> Query[tuple[Totals | None, list[str]]]:
    """Return the sum of the answers, which start with so many counts, and why any node gave none.

    Without a node that has failed, the others are asked again under new masks. They are not if its
    part may still come, since the difference of the two sums would reveal it."""
    reasons: list[str] = []
    while requests and len({each.shard for each in requests}) >= fewest_nodes:
        masks = totals.masks_for(
            [federation.nodes.info_of(each.shard).sum_key for each in requests]
        )
        replies = yield list(map(_masked, requests, masks))
        bodies = [(each.shard, reply.body) for each, reply in zip(requests, replies, strict=True)]
        if not (failures := [(s, body) for s, body in bodies if isinstance(body, RpcFailure)]):
            parts = [a for _, body in bodies if isinstance(body, Response) for a in body.arrays]
            if len(parts) == len(requests) and totals.fits(parts, counts):
                return totals.decode(parts, counts), reasons
            return None, [*reasons, "the reply is malformed"]
        reasons += [failure.reason for _, failure in failures]
        if any(failure.cause not in ("raised", "gone") for _, failure in failures):
            break
        requests = [each for each in requests if each.shard not in dict(failures)]
    return None, reasons


def _masked(request: NodeRequest, masks: SumMasks) -> NodeRequest:
    inner: Content = request.request.content
    content = SumRequest.model_validate({"masks": masks, _FIELDS[type(inner)]: inner})
    return request._replace(request=replace(request.request, content=content))
