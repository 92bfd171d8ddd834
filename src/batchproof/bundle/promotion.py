"""Choosing the version that serves."""

from collections.abc import Callable
from pathlib import Path

from batchproof.bundle.folder import MANIFEST, Bundle, open_version, survey, versions
from batchproof.bundle.history import HISTORY, Promotion, history_lock, now, save_history
from batchproof.errors import BatchproofError


def promote(model: Path, wanted: str, check: Callable[[Bundle], object] = Bundle.check) -> Bundle:
    """Make the version with this number or hash the one that serves, unless `check` raises."""
    if (model / MANIFEST).exists():
        raise BatchproofError(f"{model} is one version. Give its model's folder, {model.parent}.")
    if not versions(model):
        raise BatchproofError(f"There is no model at {model}: it has no versions.")
    bundle = open_version(model, wanted)
    check(bundle)
    with history_lock(model):
        history = survey(model)
        for record in history.written:
            if record.version == bundle.version and record.hash not in (None, bundle.model_hash):
                raise BatchproofError(
                    f"{model / bundle.version} is not the model that was given that number: "
                    f"{HISTORY} has the hash {record.hash}. Restore it, or move this one to a "
                    f"folder numbered {history.last_number + 1}."
                )
        promotion = Promotion(bundle.version, bundle.model_hash, now())
        save_history(model, history.with_promotion(promotion))
    return bundle
