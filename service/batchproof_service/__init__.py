"""Bundles in, answers out."""

from batchproof_service.app import create_app

__all__ = ["create_app"]
