"""The models being served: their versions, batching and drift."""
