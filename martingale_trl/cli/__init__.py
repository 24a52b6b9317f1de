"""The commands: flags in, a library call, output out."""
