"""Bundles in, answers out."""

from batchproof_service.http.app import create_app

__all__ = ["create_app"]
