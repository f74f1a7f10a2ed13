"""The package's samplers. Each epoch's order is a pure function, so they resume exactly."""
