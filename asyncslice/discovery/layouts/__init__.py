"""The folder layouts that are recognised without patterns."""
