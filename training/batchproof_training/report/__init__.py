"""The page that shows how a model was trained."""
