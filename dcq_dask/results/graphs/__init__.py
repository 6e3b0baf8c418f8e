"""Graph views of a result: edge and node tables, node measures and communities."""
