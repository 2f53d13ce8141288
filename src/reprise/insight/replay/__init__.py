"""Running logs and traces through the engine's scheduler and pool, with no model."""
