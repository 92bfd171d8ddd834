"""Decoded requests for one model as one job: encoded, queued, answered and counted together.

A large request is a batch of one. A batch that fails is split and tried again, so a request is
only ever refused for its rows when it is alone, in words that its neighbours cannot change.
"""

from typing import Any

from batchproof.errors import DeviceError, InputError
from batchproof_service.errors import UnavailableError
from batchproof_service.http.body import LARGE_BYTES
from batchproof_service.http.exchange import Exchange
from batchproof_service.http.protocol.call import Call
from batchproof_service.models.queue import Job, Outcome, Run

Member = tuple[Exchange, Call]


def submit_all(members: list[Member]) -> None:
    """Queue requests for one model in as few jobs as they fit. Flush its batcher afterwards."""
    by_form: dict[object, list[Member]] = {}
    for member in members:
        by_form.setdefault(member[1].encode, []).append(member)
    for alike in by_form.values():
        most_rows = alike[0][1].model.batcher.job_rows
        first = rows = 0
        for index, (_, call) in enumerate(alike):
            if rows and rows + call.info.rows > most_rows:
                Batch(alike[first:index]).submit()
                first, rows = index, 0
            rows += call.info.rows
        Batch(alike[first:]).submit()


class Batch:
    """Its calls have the same model and the same `encode`."""

    def __init__(self, members: list[Member]) -> None:
        self._members = members
        exchange, call = members[0]
        self._service, self._loop = exchange.service, exchange.loop
        self._model, self._encode = call.model, call.encode

    def submit(self) -> None:
        values: list[Any] = []
        requests, rows = [], 0
        for _, call in self._members:
            values += call.values
            requests.append(call.info)
            rows += call.info.rows
        try:
            job = Job(requests, self._encode(values), rows, self._loop, self._scored)
            self._model.batcher.submit(job)
        except Exception as error:
            self._failed(error)
        else:
            for exchange, _ in self._members:
                exchange.job = job

    def _scored(self, outcome: Outcome) -> None:
        if isinstance(outcome, Exception):
            self._failed(outcome)
            self._model.batcher.flush(self._loop)
            return
        run, end = outcome
        answered, replies = [], []
        for exchange, call in self._members:
            start, end = end, end + call.info.rows
            if exchange.ended:
                continue
            if exchange.answer_bytes >= LARGE_BYTES:
                exchange.spawn(_reply_in_thread(exchange, call, run, slice(start, end)))
                continue
            try:
                replies.append(call.reply(run, slice(start, end)))
                answered.append(exchange)
            except Exception as error:
                exchange.refuse(error)
        if answered:
            self._service.count(self._model.name, 200, answered)
        for exchange, (body, headers) in zip(answered, replies, strict=True):
            exchange.send(200, body, headers)

    def _failed(self, error: Exception) -> None:
        if len(self._members) == 1 or isinstance(error, DeviceError | UnavailableError):
            for exchange, _ in self._members:
                exchange.refuse(error)
            return
        for part in self._split(error):
            if waiting := [member for member in part if not member[0].ended]:
                Batch(waiting).submit()

    def _split(self, error: Exception) -> list[list[Member]]:
        """The request that the error points at, if any, and the others in two halves.

        So one bad request costs the others one more try, and many cost them a logarithm.
        """
        suspects, others, end = [], [], 0
        row = error.row if isinstance(error, InputError) else None
        for member in self._members:
            start, end = end, end + member[1].info.rows
            if row is not None and start <= row < end:
                suspects.append(member)
            else:
                others.append(member)
        return [suspects, others[: len(others) // 2], others[len(others) // 2 :]]


async def _reply_in_thread(exchange: Exchange, call: Call, run: Run, rows: slice) -> None:
    lanes = exchange.service.lanes
    body, headers = await lanes.run("answer", exchange.answer_bytes, call.reply, run, rows)
    exchange.answer(200, body, headers)
