"""The commands: parsed arguments in, text and an exit status out."""
