"""Which devices a view gets: YAML models, selectors and what a container was granted."""
