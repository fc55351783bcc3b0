"""The vision tower: config, module graph, plan, outputs and run time."""
