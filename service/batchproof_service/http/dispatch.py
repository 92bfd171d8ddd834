"""Where a request goes once it has arrived.

The predictions that arrive in one turn of the event loop are decoded together at its end, with no
task, and those for one model become one job. A request that would hold the loop up gets a task
instead, which awaits each slow step in a thread.
"""

import asyncio
import time
from functools import partial

from starlette.types import Message

from batchproof_service.errors import UnavailableError
from batchproof_service.http.batch import Batch, Member, submit_all
from batchproof_service.http.body import LARGE_BYTES, SMALL_BYTES, inflate, too_large
from batchproof_service.http.exchange import Exchange, Service
from batchproof_service.http.protocol.call import Call
from batchproof_service.http.protocol.decoding import requested_model
from batchproof_service.http.protocol.images import decode_images
from batchproof_service.http.protocol.reasons import Explain
from batchproof_service.http.routes.predictions import Target
from batchproof_service.models.served import ServedModel

# The rows of a larger body are encoded at once: as Python's values they take many times its size.
_PLAIN_BYTES = 2**12
# Texts take far longer to tokenise than to decode, so more than this goes to a thread.
_TEXT_BYTES = 2**14


class Dispatcher:
    """Any number of event loops may share one."""

    def __init__(self, service: Service) -> None:
        self._service, self._settings = service, service.settings
        self._repository = service.state.repository
        self._arrived: dict[asyncio.AbstractEventLoop, list[Exchange]] = {}  # in this turn

    def start(self, exchange: Exchange, *, alone: bool = False) -> None:
        """`alone` says that no other request can arrive in this turn."""
        exchange.started = time.monotonic()
        if exchange.refusal:
            exchange.refuse(exchange.refusal)
        elif exchange.head.target is None:
            exchange.spawn(self._ask_api(exchange))
        elif arrived := self._arrived.get(exchange.loop):
            arrived.append(exchange)
        elif alone:
            if model := self._submit_together([exchange]):
                model.batcher.flush(exchange.loop)
        else:
            self._arrived[exchange.loop] = [exchange]
            exchange.loop.call_soon(self._end_turn, exchange.loop)

    def _end_turn(self, loop: asyncio.AbstractEventLoop) -> None:
        by_path: dict[str, list[Exchange]] = {}
        for exchange in self._arrived.pop(loop):
            if not exchange.ended:
                by_path.setdefault(exchange.head.path, []).append(exchange)
        models = {self._submit_together(exchanges) for exchanges in by_path.values()}
        for model in models:
            if model:
                model.batcher.flush(loop)

    def _submit_together(self, exchanges: list[Exchange]) -> ServedModel | None:
        """These requests have one path. Returns its model, if that is in memory."""
        target = exchanges[0].head.target
        assert target
        model = self._repository.serving(target.name, target.version)
        quick_bytes = _quick_bytes(target, model) if model else 0
        members: list[Member] = []
        for exchange in exchanges:
            if not model or len(exchange.body) >= quick_bytes or exchange.head.encoding:
                exchange.spawn(self._submit_slowly(exchange, target))
                continue
            try:
                call = self._decode(exchange, target, model, target.version)
                exchange.reserve_answer(call)
                members.append((exchange, call))
            except Exception as error:
                exchange.refuse(error)
        submit_all(members)
        return model

    async def _submit_slowly(self, exchange: Exchange, target: Target) -> None:
        lanes, body = self._service.lanes, exchange.body
        if exchange.head.encoding:
            exchange.body = body = await self._inflate(body, exchange.head.encoding)
            exchange.hold_body(len(body), of=len(body))
        name, version = target.name, target.version
        if not name and len(body) < LARGE_BYTES:
            name, version = requested_model(body, self._settings)
        elif not name:
            name, version = await lanes.run(
                "body", len(body), requested_model, body, self._settings
            )
        model = await self._repository.find(name, version)
        decode = partial(self._decode, exchange, target, model, version)
        quick = len(body) < _quick_bytes(target, model)
        call = decode() if quick else await lanes.run("body", len(body), decode)
        if call.has_files:
            await self._decode_files(exchange, call, len(body))
        if isinstance(call, Explain):
            exchange.hold_answer(call)
            await lanes.run("reasons", exchange.answer_bytes, self._explain, exchange, call)
        exchange.reserve_answer(call)
        Batch([(exchange, call)]).submit()
        # Other tasks of this turn may have rows for the same run.
        exchange.loop.call_soon(model.batcher.flush, exchange.loop)

    def _decode(
        self, exchange: Exchange, target: Target, model: ServedModel, pin: str | None
    ) -> Call:
        """`pin` is the version that the request names, if any."""
        head, body = exchange.head, exchange.body
        exchange.model_name, exchange.body = model.name, b""
        call = target.route.parse(body, head.headers, model, self._settings)
        info = call.info
        info.check = head.check
        if self._settings.decision_log:
            info.request_id = exchange.id.decode(errors="backslashreplace")
        if pin is not None:
            current = self._repository.serving(model.name, None)
            info.in_service = current is not None and current.version == model.version
        if model.manifest.length or (len(body) > _PLAIN_BYTES and _encode_early(call, len(body))):
            call.tensors()
        return call

    async def _inflate(self, body: bytes, encoding: bytes) -> bytes:
        """On the loop if that comes to little, and otherwise in a thread."""
        most = self._settings.max_body_bytes
        plain = inflate(body, encoding, min(LARGE_BYTES, most)) if len(body) < LARGE_BYTES else None
        if plain is None:
            lanes = self._service.lanes
            plain = await lanes.run("inflate", len(body), inflate, body, encoding, most)
        if plain is None:
            raise too_large(self._settings)
        return plain

    async def _decode_files(self, exchange: Exchange, call: Call, body_bytes: int) -> None:
        """Their pixels count as part of the body, from before they exist."""
        size = body_bytes + call.info.rows * call.model.manifest.inputs[0].row_bytes
        exchange.hold_body(size, of=size)
        in_lane = partial(self._service.lanes.run, "images", body_bytes // call.info.rows)
        await decode_images(call, in_lane, partial(self._check_wait, exchange))

    def _explain(self, exchange: Exchange, call: Explain) -> None:
        self._check_wait(exchange)
        call.explain()

    def _check_wait(self, exchange: Exchange) -> None:
        if exchange.seconds > self._settings.max_queue_seconds:
            raise UnavailableError("The request waited too long in the queue.")

    async def _ask_api(self, exchange: Exchange) -> None:
        sent: list[Message] = []
        incoming = asyncio.Queue[Message]()
        incoming.put_nowait({"type": "http.request", "body": exchange.body})

        async def send(message: Message) -> None:
            sent.append(message)

        await self._service.api(dict(exchange.head.scope), incoming.get, send)
        headers = [header for header in sent[0]["headers"] if header[0] != b"content-length"]
        exchange.answer(sent[0]["status"], b"".join(x.get("body", b"") for x in sent), headers)


def _encode_early(call: Call, body_bytes: int) -> bool:
    """Whether a body over `_PLAIN_BYTES` should not wait to be encoded with its neighbours."""
    return not call.has_files and (body_bytes > SMALL_BYTES or not call.has_only_arrays())


def _quick_bytes(target: Target, model: ServedModel) -> int:
    """The event loop itself may decode a body under this size."""
    if target.route.slow or model.manifest.image:
        return 0
    return _TEXT_BYTES if model.manifest.tokenizer else LARGE_BYTES
