"""From rows to answers, in memory or from file to file."""
