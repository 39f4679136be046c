"""The page's settings, who may use it, and its HTML."""
