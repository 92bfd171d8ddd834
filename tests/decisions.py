"""Decision logs written as a server writes them, with no server."""

import json

from batchproof.audit.recorder import Recorder, RequestInfo
from batchproof.audit.writer import Writer
from batchproof.bundle.folder import open_bundle
from batchproof.explain.explainer import Explainer
from batchproof.runtime.engine import Engine
from batchproof.scorer import Scorer


class Desk:
    """One process that answers rows. Its own log is `said`, beside the decision log's folder."""

    def __init__(self, folder):
        self.said = folder.with_name("server.log")
        self.writer, self.scorers = Writer(folder, self._tell), {}

    def _tell(self, event, *_, **fields):
        with self.said.open("a") as file:
            print(json.dumps({"event": event, **fields}), file=file)

    def ask(self, model, rows, ids=None, *, request="r", explain=False, tensors=False, **more):
        if model not in self.scorers:
            self.scorers[model] = Scorer(Engine(open_bundle(model), device="cpu"))
        scorer = self.scorers[model]
        inputs = scorer.encode(rows)
        asked = RequestInfo(request, len(rows), None if tensors else rows, ids, **more)
        if explain:
            asked.explained = Explainer(scorer).explain(inputs, asked.explain_class)
        outputs = scorer.run(inputs)
        assert self.writer.write(Recorder(scorer), [asked], inputs, outputs)
        return asked.explained or scorer.answers(inputs, outputs)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.writer.close()


def files(log):
    return sorted(log.glob("*.jsonl"))


def lines(log):
    return [line for path in files(log) for line in path.read_bytes().splitlines()]


def write_lines(path, lines):
    path.write_bytes(b"".join(line + b"\n" for line in lines))
