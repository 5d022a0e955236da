"""What `jaxpo train`, `eval`, `export` and `data` do, from the command line or from Python."""
