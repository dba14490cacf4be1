"""One file a command, wiring the parts below it. Also the Python API."""
