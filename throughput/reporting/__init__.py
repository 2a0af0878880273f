"""Documents that say what a run found, and the renderers that write them out."""
