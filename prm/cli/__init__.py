"""The `prm` command. Heavy imports stay inside the command that needs them."""
