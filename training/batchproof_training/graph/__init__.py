"""An editable graph: its builder, its shapes and its evaluation. Fit and export both use it."""
