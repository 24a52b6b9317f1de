"""One module per command: flags in, a library call, output out."""
