"""The kernel compiler: a stage is traced to a graph, planned as loops, and emitted for a device."""
