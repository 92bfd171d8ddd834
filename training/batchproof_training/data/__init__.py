"""From a user's table to columns of numbers, with a reason for each decision."""
