"""The machine: its devices and their mesh, the other hosts, the compiler, timing and signals."""
