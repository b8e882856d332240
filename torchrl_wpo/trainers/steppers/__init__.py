"""One update of a loss's weights, by Adam or by a natural step."""
