"""From a user's file to a plain graph that computes the same."""
