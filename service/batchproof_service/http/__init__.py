"""Requests in and responses out: the front, bodies, protocols and routes."""
