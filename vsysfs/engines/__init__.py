"""CDI specs, and wiring up container engines."""
