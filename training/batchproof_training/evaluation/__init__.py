"""How good a finished model is on a labelled file, alone or against another."""
