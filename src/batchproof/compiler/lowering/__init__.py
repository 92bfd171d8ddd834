"""The passes that turn a folded graph into an exact one."""
